//! What a graph declares of its inputs and outputs.

use std::fmt;

use pelton_ir::{Result, Size, bail, ensure};

use crate::file::proto::{InnerType, TensorTypeProto, TypeProto, ValueInfo};
use crate::value::{Element, Value};

#[derive(Debug, Clone, PartialEq)]
pub enum Dimension {
    Fixed(i64),
    Named(String),
    Unknown,
}

impl Dimension {
    pub(super) fn fixed(&self) -> Option<i64> {
        if let Self::Fixed(len) = self { Some(*len) } else { None }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum ValueType {
    Tensor {
        element: Element,
        shape: Option<Vec<Dimension>>,
    },
    /// The inner type is that of the same tensor once it is dense.
    Sparse(Box<ValueType>),
    Sequence(Box<ValueType>),
    Optional(Box<ValueType>),
    Undeclared,
}

#[derive(Debug, Clone)]
pub struct Port {
    pub name: String,
    pub ty: ValueType,
    /// Whether an initializer stands in for this input where none is given.
    pub has_default: bool,
}

impl ValueType {
    pub(super) fn of(info: &ValueInfo) -> Result<Self> {
        Self::from_proto(info.ty.as_ref()).map_err(|error| error.within(&format!("the value {:?}", info.name())))
    }

    fn from_proto(ty: Option<&TypeProto>) -> Result<Self> {
        let inner = |outer: &InnerType| Self::from_proto(outer.elem_type.as_ref()).map(Box::new);
        Ok(match ty {
            Some(TypeProto { tensor_type: Some(tensor), .. }) if tensor.elem_type() != 0 => Self::of_tensor(tensor)?,
            Some(TypeProto { sequence_type: Some(sequence), .. }) => Self::Sequence(inner(sequence)?),
            Some(TypeProto { optional_type: Some(optional), .. }) => Self::Optional(inner(optional)?),
            Some(TypeProto { map_type: Some(_), .. }) => bail!(Unsupported, "maps are not supported"),
            Some(TypeProto { sparse_tensor_type: Some(tensor), .. }) => Self::Sparse(Self::of_tensor(tensor)?.into()),
            Some(TypeProto { opaque_type: Some(_), .. }) => bail!(Unsupported, "opaque values are not supported"),
            _ => Self::Undeclared,
        })
    }

    fn of_tensor(tensor: &TensorTypeProto) -> Result<Self> {
        let dimensions = tensor.shape.iter().flat_map(|shape| &shape.dim);
        let dimensions = dimensions.map(|dimension| match (dimension.dim_value, dimension.dim_param()) {
            (Some(len @ 0..), _) => Dimension::Fixed(len),
            (_, "") => Dimension::Unknown,
            (_, name) => Dimension::Named(name.into()),
        });
        let shape = tensor.shape.is_some().then(|| dimensions.collect());
        Ok(Self::Tensor { element: Element::from_code(tensor.elem_type().into())?, shape })
    }

    /// The element type of the tensor, or of the tensors inside.
    pub(super) fn element(&self) -> Option<Element> {
        match self {
            Self::Tensor { element, .. } => Some(*element),
            Self::Sparse(inner) | Self::Sequence(inner) | Self::Optional(inner) => inner.element(),
            Self::Undeclared => None,
        }
    }

    pub fn dimensions(&self) -> Option<&[Dimension]> {
        match self {
            Self::Tensor { shape, .. } => shape.as_deref(),
            Self::Optional(inner) | Self::Sparse(inner) => inner.dimensions(),
            _ => None,
        }
    }

    /// Sizes that have a name or none are not compared with each other, since files are careless with them.
    pub(crate) fn check(&self, value: &Value) -> Result<()> {
        match (self, value) {
            (Self::Undeclared, _) | (Self::Optional(_), Value::Absent) => Ok(()),
            (Self::Optional(inner) | Self::Sparse(inner), _) => inner.check(value),
            (Self::Sequence(inner), Value::Sequence(items)) => {
                let element = if let Self::Tensor { element, .. } = **inner { Some(element) } else { None };
                let inner = element.map_or(Self::Undeclared, |element| Self::Tensor { element, shape: None });
                items.iter().try_for_each(|item| inner.check(item))
            }
            (Self::Tensor { element, shape }, _) if value.element().is_ok_and(|given| is_alike(given, *element)) => {
                let (given, Some(declared)) = (value.shape()?, shape) else { return Ok(()) };
                let fits = |(size, own): (&Size, &Dimension)| own.fixed().is_none_or(|len| size.may_equal(&len.into()));
                let is_right = given.len() == declared.len() && given.iter().zip(declared).all(fits);
                ensure!(is_right, Value, "has shape {given}, but the model needs {}", tuple(declared));
                Ok(())
            }
            _ => bail!(DType, "is {}, but the model needs {self}", value.describe()),
        }
    }
}

/// A module may have been converted to another precision.
fn is_alike(a: Element, b: Element) -> bool {
    a == b || [a, b].iter().all(|element| element.dtype().is_ok_and(|dtype| dtype.is_float()))
}

/// Writes a declared shape as Python writes a tuple.
fn tuple(dimensions: &[Dimension]) -> String {
    let text = |dimension: &Dimension| match dimension {
        Dimension::Fixed(len) => len.to_string(),
        Dimension::Named(name) => name.escape_debug().to_string(),
        Dimension::Unknown => "?".into(),
    };
    let sizes: Vec<_> = dimensions.iter().map(text).collect();
    format!("({}{})", sizes.join(", "), if sizes.len() == 1 { "," } else { "" })
}

/// Writes the type as ONNX does, such as `seq(tensor(float))`.
impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor { element, .. } => write!(f, "tensor({})", element.onnx_name()),
            Self::Sparse(inner) => write!(f, "sparse_{inner}"),
            Self::Sequence(inner) => write!(f, "seq({inner})"),
            Self::Optional(inner) => write!(f, "optional({inner})"),
            Self::Undeclared => f.write_str("unknown"),
        }
    }
}
