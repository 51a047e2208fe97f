//! The table through which front ends call a composed operation by name, with no glue for each one.
//!
//! A front end wraps its own values as [`Argument`]s. The type of each parameter of the Rust function then decides how
//! its argument is read, so that a wrong argument gets the front end's own error.

use pelton_ir::{Axes, Result, Scalar, Size, bail, ensure};
use pelton_tensor::{Operand, Tensor};
use smallvec::{SmallVec, smallvec};

/// One row of the table, which [`operation!`] makes.
pub struct Operation {
    /// The name of the Rust function, and of its attribute in Python's `_core.ops`.
    pub name: &'static str,
    pub parameters: &'static [&'static str],
    /// The ONNX operator with this meaning, and its attributes. See [`Self::onnx`].
    pub onnx: Option<(&'static str, &'static [Attribute])>,
    /// The ATen operator (PyTorch's) that takes the same arguments in the same order.
    pub aten: Option<&'static str>,
    pub(crate) function: fn(&[&dyn Argument]) -> Result<Results>,
}

/// A numeric attribute of an ONNX operator: its name and its default.
#[derive(Clone, Copy)]
pub enum Attribute {
    Float(&'static str, f32),
    Int(&'static str, i64),
}

/// The results of an operation. An optional one may be missing.
pub type Results = SmallVec<[Option<Tensor>; 1]>;

impl Operation {
    /// Makes it the ONNX operator `name`, whose inputs are the first parameters and whose attributes are the rest.
    pub(crate) const fn onnx(self, name: &'static str, attributes: &'static [Attribute]) -> Self {
        Self { onnx: Some((name, attributes)), ..self }
    }

    pub(crate) const fn aten(self, name: &'static str) -> Self {
        Self { aten: Some(name), ..self }
    }

    pub fn call(&self, arguments: &[&dyn Argument]) -> Result<Results> {
        let Self { name, parameters, .. } = self;
        ensure!(arguments.len() == parameters.len(), DType, "{name}: takes {parameters:?}, not {}", arguments.len());
        (self.function)(arguments)
    }
}

/// The row for a function of the same file: `operation!(celu(x, alpha))`.
macro_rules! operation {
    ($name:ident($($parameter:ident),* $(,)?)) => {
        $crate::table::Operation {
            name: stringify!($name),
            parameters: &[$(stringify!($parameter)),*],
            onnx: None,
            aten: None,
            function: |arguments| {
                let &[$($parameter),*] = arguments else { unreachable!("`call` has counted the arguments") };
                $(let mut $parameter = ($parameter, None);)*
                self::$name($($crate::table::Passed::pass($parameter.0, &mut $parameter.1)?),*)
                    .map($crate::table::IntoResults::into_results)
            },
        }
    };
}
pub(crate) use operation;

/// A value of a front end, which can be read as whatever a parameter needs.
pub trait Argument {
    fn is_none(&self) -> bool;
    /// A tensor, or a number that takes the dtype of the tensor beside it.
    fn operand(&self) -> Result<Operand<'static>>;
    fn real(&self) -> Result<f64>;
    fn int(&self) -> Result<i64>;
    fn flag(&self) -> Result<bool>;

    fn tensor(&self) -> Result<Tensor> {
        self.operand()?.into_tensor()
    }

    /// An integer that a trace may keep symbolic.
    fn size(&self) -> Result<Size> {
        self.int().map(Size::from)
    }

    fn text(&self) -> Result<String> {
        bail!(DType, "expected a string")
    }

    /// Visits the items of a list. Any other value is its own only item.
    fn for_each(&self, visit: &mut dyn FnMut(&dyn Argument) -> Result<()>) -> Result<()>;
}

/// The arguments of a front end that has only tensors and numbers, as ONNX has.
impl Argument for Option<Operand<'static>> {
    fn is_none(&self) -> bool {
        Option::is_none(self)
    }

    fn operand(&self) -> Result<Operand<'static>> {
        self.clone().map_or_else(|| bail!(Value, "an input is missing"), Ok)
    }

    fn real(&self) -> Result<f64> {
        if let Some(Operand::Number(Scalar::Float(number))) = self { Ok(*number) } else { Ok(self.int()? as f64) }
    }

    fn int(&self) -> Result<i64> {
        let Some(Operand::Number(Scalar::Int(number))) = self else { bail!(DType, "expected an integer") };
        Ok(*number as i64)
    }

    fn flag(&self) -> Result<bool> {
        Ok(self.int()? != 0)
    }

    fn for_each(&self, visit: &mut dyn FnMut(&dyn Argument) -> Result<()>) -> Result<()> {
        visit(self)
    }
}

/// A type that an operation can take by value.
pub trait Parameter: Sized {
    fn read(argument: &dyn Argument) -> Result<Self>;
}

macro_rules! parameters {
    ($($ty:ty: $method:ident),+) => {
        $(impl Parameter for $ty {
            fn read(argument: &dyn Argument) -> Result<Self> {
                argument.$method()
            }
        })+
    };
}

parameters! { Tensor: tensor, Operand<'_>: operand, f64: real, i64: int, bool: flag, Size: size, String: text }

impl Parameter for usize {
    fn read(argument: &dyn Argument) -> Result<Self> {
        let count = argument.int()?;
        ensure!(count >= 0, Value, "expected a size, stride or count, which cannot be negative, but got {count}");
        Ok(count as Self)
    }
}

/// The front end has checked that the axes exist, and has counted them from the front.
impl Parameter for Axes {
    fn read(argument: &dyn Argument) -> Result<Self> {
        Ok(Vec::<usize>::read(argument)?.into_iter().collect())
    }
}

impl<T: Parameter> Parameter for Option<T> {
    fn read(argument: &dyn Argument) -> Result<Self> {
        (!argument.is_none()).then(|| T::read(argument)).transpose()
    }
}

impl<T: Parameter> Parameter for Vec<T> {
    fn read(argument: &dyn Argument) -> Result<Self> {
        let mut items = Self::new();
        argument.for_each(&mut |item| T::read(item).map(|item| items.push(item)))?;
        Ok(items)
    }
}

impl<T: Parameter, const COUNT: usize> Parameter for [T; COUNT] {
    fn read(argument: &dyn Argument) -> Result<Self> {
        Vec::read(argument)?.try_into().or_else(|_| bail!(Value, "expected {COUNT} items"))
    }
}

impl<T: Parameter> Parameter for (T, T) {
    fn read(argument: &dyn Argument) -> Result<Self> {
        <[T; 2]>::read(argument).map(Self::from)
    }
}

/// A type that an operation can take: a [`Parameter`], or a reference to one, which `held` owns during the call.
pub trait Passed<'a>: Sized {
    type Held;

    fn pass(argument: &dyn Argument, held: &'a mut Option<Self::Held>) -> Result<Self>;
}

impl<T: Parameter> Passed<'_> for T {
    type Held = ();

    fn pass(argument: &dyn Argument, _: &mut Option<()>) -> Result<Self> {
        T::read(argument)
    }
}

macro_rules! borrowed {
    ($([$($generics:tt)*] $ty:ty, $held:ty, |$value:ident| $borrow:expr;)+) => {
        $(impl<'a, $($generics)*> Passed<'a> for $ty {
            type Held = $held;

            fn pass(argument: &dyn Argument, held: &'a mut Option<$held>) -> Result<Self> {
                let $value: &'a $held = held.insert(Parameter::read(argument)?);
                Ok($borrow)
            }
        })+
    };
}

borrowed! {
    [] &'a Tensor, Tensor, |tensor| tensor;
    [] Option<&'a Tensor>, Option<Tensor>, |tensor| tensor.as_ref();
    [] &'a Size, Size, |size| size;
    [] &'a str, String, |text| text;
    [T: Parameter] &'a [T], Vec<T>, |items| items;
    [T: Parameter] Option<&'a [T]>, Option<Vec<T>>, |items| items.as_deref();
}

/// A type that an operation can return.
pub trait IntoResults {
    fn into_results(self) -> Results;
}

impl IntoResults for Tensor {
    fn into_results(self) -> Results {
        smallvec![Some(self)]
    }
}

impl<T: Into<Option<Tensor>>> IntoResults for Vec<T> {
    fn into_results(self) -> Results {
        self.into_iter().map(T::into).collect()
    }
}

impl<T: Into<Option<Tensor>>, const COUNT: usize> IntoResults for [T; COUNT] {
    fn into_results(self) -> Results {
        self.into_iter().map(T::into).collect()
    }
}

impl IntoResults for (Tensor, Option<Tensor>) {
    fn into_results(self) -> Results {
        smallvec![Some(self.0), self.1]
    }
}
