//! Tables of the functions and methods of `_core` that only hand their arguments to the engine.
//! `lib.rs` must export each function.

/// Declares a Python function for each row `name(parameters) -> Type => expression;`. The expression may use `?`.
macro_rules! forward {
    ($($(#[$($attribute:tt)*])* $name:ident($($parameters:tt)*) $(-> $result:ty)? => $call:expr;)+) => {$(
        #[pyfunction]
        $(#[$($attribute)*])*
        #[allow(unused_parens, reason = "the parentheses are the unit type of a row without a result")]
        pub fn $name($($parameters)*) -> $crate::error::Result<($($result)?)> {
            Ok($call)
        }
    )+};
}

/// Does the same as [`forward`] for rows whose expression is a tensor operation. Python gets its result as a `Tensor`.
macro_rules! tensor_functions {
    ($($(#[$($attribute:tt)*])* $name:ident($($parameters:tt)*) => $call:expr;)+) => {$(
        #[pyfunction]
        $(#[$($attribute)*])*
        pub fn $name($($parameters)*) -> $crate::error::Result<$crate::tensor::PyTensor> {
            $crate::tensor::wrap($call)
        }
    )+};
}

/// Lets a class's methods begin with a [`forward`] table. PyO3 needs them all in one block, with no macro inside it.
macro_rules! methods {
    (impl $class:ident {
        forward! { $($(#[$($attribute:tt)*])* $name:ident($($parameters:tt)*) $(-> $result:ty)? => $call:expr;)+ }
        $($others:tt)*
    }) => {
        #[pymethods]
        #[allow(unused_parens, reason = "the parentheses are the unit type of a row without a result")]
        impl $class {
            $($(#[$($attribute)*])*
            fn $name($($parameters)*) -> $crate::error::Result<($($result)?)> {
                Ok($call)
            })+
            $($others)*
        }
    };
}

pub(crate) use {forward, methods, tensor_functions};
