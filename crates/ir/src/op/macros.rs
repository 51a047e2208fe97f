//! The macros that turn the rows of `table.rs` into enums and their methods, and the one that looks operations up.

/// Defines an enum whose variants are stored by name. Its fields are [`Field`](super::attribute::Field)s, so they can
/// be listed, bound and set without naming the variant.
macro_rules! stored_enum {
    ($(#[$meta:meta])* $enum:ident $what:literal {$(
        $(#[$doc:meta])* $variant:ident $stored:literal
        $(($only:ident: $only_ty:ty))? $({ $($field:ident: $ty:ty),+ })?,
    )+}) => {
        $(#[$meta])*
        pub enum $enum {
            $($(#[$doc])* $variant $(($only_ty))? $({ $($field: $ty),+ })?,)+
        }

        $crate::encode_enums! { $enum $what { $($stored $variant $(($only))? $({ $($field),+ })?,)+ } }

        #[allow(unused_variables, reason = "some enums have no fields")]
        impl Variants for $enum {
            const STORED_NAMES: &[&str] = &[$($stored),+];

            #[inline]
            fn stored_name(&self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $stored,)+
                }
            }

            fn describe_fields(&self, out: &mut Attributes) {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        $($only.describe(stringify!($only), out);)?
                        $($($field.describe(stringify!($field), out);)+)?
                    }
                )+}
            }

            fn map_sizes_of_fields(&mut self, f: &mut dyn FnMut(&mut $crate::Size)) {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        $($only.map_sizes(f);)?
                        $($($field.map_sizes(f);)+)?
                    }
                )+}
            }

            fn from_fields(stored_name: &str, given: &mut Given) -> $crate::Result<Self> {
                Ok(match stored_name {
                    $($stored => Self::$variant
                        $((attribute::take(given, stringify!($only))?))?
                        $({ $($field: attribute::take(given, stringify!($field))?),+ })?,)+
                    _ => $crate::bail!(Value, "there is no {} {stored_name:?}", $what),
                })
            }
        }
    };
}

/// Defines enums without fields. The header of each names its columns, and each column becomes a method.
macro_rules! choices {
    ($($(#[$meta:meta])* $enum:ident $what:literal $columns:tt {
        $($(#[$doc:meta])* $variant:ident $stored:literal $values:tt,)+
    })+) => {$(
        stored_enum! {
            $(#[$meta])* #[derive(Debug, Clone, Copy, PartialEq, Eq)]
            $enum $what { $($(#[$doc])* $variant $stored,)+ }
        }

        impl Choice for $enum {}

        impl $enum {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                self.stored_name()
            }

            choices!(@columns $columns $($variant $values)+);
        }
    )+};
    // Each step makes a method of the first remaining column.
    (@columns () $($rows:tt)+) => {};
    (@columns ($column:ident: $ty:ty $(, $($columns:tt)+)?) $($variant:ident ($value:expr $(, $rest:expr)*))+) => {
        #[inline]
        #[must_use]
        pub fn $column(self) -> $ty {
            match self {
                $(Self::$variant => $value,)+
            }
        }

        choices!(@columns ($($($columns)+)?) $($variant ($($rest),*))+);
    };
}

/// Defines an enum of operations. The header of `table.rs` explains the rows. The type after the arrow is that of a
/// decomposition, so that a composite without one does not compile.
macro_rules! operations {
    ($(#[$meta:meta])* $enum:ident $what:literal $(-> $decomposed:ty)? {$(
        $(#[$doc:meta])* $variant:ident $stored:literal
        $(($only:ident: $only_ty:ty))? $({ $($field:ident: $ty:ty),+ })?: $class:expr, $fails:expr, $effect:expr,
        $operands:pat $(if $guard:expr)? => $types:expr
        $(, cost: |$result:ident| $cost:expr)?
        $(, decomposition: $formula:expr)?
        $(, name: $name:expr)?
        $(, plugin_name: $plugin_name:expr)?
        $(, attributes: [$($shown:ident $(= $value:expr)?),*])?;
    )+}) => {
        stored_enum! {
            $(#[$meta])*
            $enum $what { $($(#[$doc])* $variant $stored $(($only: $only_ty))? $({ $($field: $ty),+ })?,)+ }
        }

        #[allow(unused, irrefutable_let_patterns, reason = "every entry of a row can name all attributes and operands")]
        impl $enum {
            #[inline]
            pub fn class(&self) -> Class {
                match self { $(Self::$variant $(($only))? $({ $($field),+ })? => $class,)+ }
            }

            #[inline]
            pub fn fails(&self) -> Fails {
                match self { $(Self::$variant $(($only))? $({ $($field),+ })? => $fails,)+ }
            }

            #[inline]
            pub fn effect(&self) -> Effect {
                match self { $(Self::$variant $(($only))? $({ $($field),+ })? => $effect,)+ }
            }

            /// Applies the row's shape rule.
            #[inline]
            pub(super) fn push_types(
                &self,
                inputs: &[&TensorType],
                out: &mut $crate::Outputs<TensorType>,
            ) -> $crate::Result<()> {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => if let $operands = *inputs $(&& $guard)? {
                        ResultTypes::push_to($types, out);
                        return Ok(());
                    }
                )+}
                $crate::bail!(Value, "cannot take the operands {inputs:?}")
            }

            /// A rough count of the arithmetic, or 0 if that is not far more than the elements read and written.
            #[inline]
            pub fn multiply_adds(&self, inputs: &[&TensorType], first_result: &TensorType) -> usize {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        $(if let $operands = *inputs && let $result = first_result { return $cost; })?
                    }
                )+}
                0
            }

            /// Applies the row's decomposition to operands that have passed the shape rule.
            #[allow(clippy::toplevel_ref_arg, reason = "a row can name all its operands as one slice")]
            pub(super) fn formula<'a>(&self, inputs: &[Expr<'a>]) $(-> $decomposed)? {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        let $operands = *inputs else { unreachable!("the shape rule has counted the operands") };
                        $($formula)?
                    }
                )+}
            }

            /// The name that errors and graph text use.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$variant $(($only))? $({ $($field),+ })? => { $(return $name;)? })+ }
                self.stored_name()
            }

            /// The name that plugins see, for operands that have passed the shape rule.
            pub fn plugin_name(&self, inputs: &[&TensorType]) -> &'static str {
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {
                        $(if let $operands = *inputs { return $plugin_name; })?
                    }
                )+}
                self.name()
            }

            /// The attributes that plugins see: what neither the name nor the types of the results tell.
            pub fn attributes(&self) -> Attributes {
                let mut out = Attributes::new();
                match self {$(
                    Self::$variant $(($only))? $({ $($field),+ })? => {$(
                        $($(let $shown = $value;)? $shown.describe(stringify!($shown), &mut out);)*
                        return out;
                    )?}
                )+}
                self.describe_fields(&mut out);
                out
            }
        }
    };
}

pub(super) use {choices, operations, stored_enum};

/// Finds an operation in a table of patterns. It gives `Some` of the first row that fits, and `None` on a miss.
///
/// No `match` on an operation may have a catch-all arm, because a new operation would take that arm unnoticed. Code
/// that knows only some operations, such as an exporter, a device or a rewrite, lists them here. A miss must then be
/// safe for any operation at all: refuse it, decompose it or leave it alone, but never treat it as another.
#[macro_export]
macro_rules! lookup {
    ($subject:expr, { $($rows:tt)+ }) => {
        'lookup: {
            Some(match $subject {
                $($rows)+
                #[allow(unreachable_patterns, reason = "a table may know every operation that exists so far")]
                _ => break 'lookup None,
            })
        }
    };
}
