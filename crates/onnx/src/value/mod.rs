//! What flows along the edges of an ONNX graph.

mod dequantized;
mod element;
mod narrow;
mod rounded;
mod sequence;
mod sparse;

use std::sync::Arc;

use pelton_ir::{DType, Result, Scalar, Shape, Size, TensorType, bail, ensure};
use pelton_tensor::{Tensor, ops, trace};

pub use self::dequantized::{Dequantized, ScaledBytes, ScaledSums};
pub use self::element::{Element, Narrow};
pub(crate) use self::narrow::Rounding;
pub use self::rounded::Rounded;
pub use self::sequence::Sequence;
pub use self::sparse::Sparse;

/// Integer tensors of up to so many elements are followed as sizes.
pub(crate) const MOST_SIZES: usize = 128;
/// Of sizes or axes that are read from one tensor, which may be a broadcast of any length.
const MOST_LISTED: usize = 1 << 20;

/// An optional that is present is its contents.
#[derive(Clone)]
pub enum Value {
    Tensor(Tensor),
    /// Integers or flags that follow from symbolic sizes. There are none outside a trace.
    Sizes(Table<Size>, DType),
    Codes(Tensor, Narrow),
    /// Quantized from numbers on the tape. There are none where no gradient is wanted.
    Rounded(Arc<Rounded>),
    /// It never leaves the graph that made it.
    Dequantized(Arc<dyn Dequantized>),
    Strings(Table<String>),
    /// A weight that stands for `base + left @ right`, which a product need not form.
    Adapted {
        base: Tensor,
        left: Tensor,
        right: Tensor,
    },
    /// An operator that takes no sparse tensors gets it dense.
    Sparse(Arc<Sparse>),
    Sequence(Sequence),
    Absent,
}

/// Elements on the host, in row-major order.
#[derive(Clone)]
pub struct Table<T> {
    shape: Shape,
    items: Arc<[T]>,
}

impl<T> Table<T> {
    pub fn new(shape: Shape, items: Vec<T>) -> Result<Self> {
        ensure!(
            shape.element_count() == items.len().into(),
            Value,
            "{} elements do not fill shape {shape}",
            items.len()
        );
        Ok(Self { shape, items: items.into() })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn items(&self) -> &[T] {
        &self.items
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl Value {
    /// A plain tensor, if none of them is symbolic.
    pub(crate) fn from_sizes(shape: Shape, sizes: Vec<Size>, dtype: DType) -> Result<Self> {
        match sizes.iter().map(Size::constant).collect::<Option<Vec<_>>>() {
            Some(numbers) => Ok(Tensor::from_slice(&numbers, shape)?.astype(dtype)?.into()),
            None => Ok(Self::Sizes(Table::new(shape, sizes)?, dtype)),
        }
    }

    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Sizes(table, dtype) => {
                let single = |size: &Size| Tensor::full(TensorType::new(DType::I64, [1usize]), size.clone());
                let singles = table.items.iter().map(single).collect::<Result<Vec<_>>>()?;
                ops::concat(&singles, 0)?.reshape(table.shape.clone())?.astype(*dtype)
            }
            Self::Adapted { base, left, right } => base.add(left.matmul(right)?.reshape(base.shape().clone())?),
            Self::Sparse(sparse) => sparse.dense(),
            Self::Dequantized(value) => value.tensor(),
            Self::Rounded(rounded) => rounded.stored.tensor(),
            _ => bail!(DType, "needs a tensor of plain numbers, not {}", self.describe()),
        }
    }

    pub fn describe(&self) -> String {
        match (self, self.element().and_then(|element| Ok((element, self.shape()?)))) {
            (_, Ok((element, shape))) => format!("{element}{shape}"),
            (Self::Absent, _) => "an empty optional".into(),
            _ => "a sequence".into(),
        }
    }

    pub fn element(&self) -> Result<Element> {
        Ok(match self {
            Self::Tensor(tensor) | Self::Adapted { base: tensor, .. } => Element::Plain(tensor.dtype()),
            Self::Sparse(sparse) => Element::Plain(sparse.values.dtype()),
            Self::Dequantized(value) => Element::Plain(value.ty().dtype),
            Self::Sizes(_, dtype) => Element::Plain(*dtype),
            Self::Codes(_, narrow) => Element::Narrow(*narrow),
            Self::Rounded(rounded) => rounded.stored.element()?,
            Self::Strings(_) => Element::String,
            Self::Sequence(_) | Self::Absent => bail!(DType, "needs a tensor, not a sequence or an empty optional"),
        })
    }

    pub fn shape(&self) -> Result<&Shape> {
        Ok(match self {
            Self::Tensor(tensor) | Self::Codes(tensor, _) | Self::Adapted { base: tensor, .. } => tensor.shape(),
            Self::Sizes(Table { shape, .. }, _) | Self::Strings(Table { shape, .. }) => shape,
            Self::Sparse(sparse) => &sparse.shape,
            Self::Dequantized(value) => &value.ty().shape,
            Self::Rounded(rounded) => rounded.stored.shape()?,
            Self::Sequence(_) | Self::Absent => bail!(DType, "needs a tensor, not a sequence or an empty optional"),
        })
    }

    /// Its numbers, with those of a narrow type decoded.
    pub fn numbers(&self) -> Result<Tensor> {
        if let Self::Codes(codes, narrow) = self.stored() { narrow.decode(codes) } else { self.tensor() }
    }

    /// The elements of an integer or bool tensor, unless they are known only when a program runs, or are too many.
    pub(crate) fn known_sizes(&self) -> Result<Option<Vec<Size>>> {
        Ok(match self {
            Self::Sizes(table, _) => Some(table.items.to_vec()),
            Self::Tensor(tensor) if tensor.ty().known_elements() > MOST_LISTED => None,
            Self::Tensor(tensor) if !tensor.is_traced() && !tensor.dtype().is_float() => {
                Some(tensor.to_vec::<i64>()?.into_iter().map(Size::from).collect())
            }
            _ => None,
        })
    }

    /// Its only element, if that can be had without a wait and without losing a gradient.
    pub(crate) fn known_number(&self) -> Option<Scalar> {
        let Self::Tensor(tensor) = self else { return None };
        (tensor.is_ready() && !tensor.requires_grad() && tensor.shape().element_count() == Size::ONE).then_some(())?;
        match tensor.dtype() {
            DType::U64 => tensor.item::<u64>().ok().map(|number| Scalar::Int(number.into())),
            dtype if dtype.is_float() => tensor.item::<f64>().ok().map(Scalar::from),
            _ => tensor.item::<i64>().ok().map(Scalar::from),
        }
    }

    /// The number of its elements, if that is few enough for a list of sizes or axes.
    pub(crate) fn list_len(&self) -> Result<usize> {
        let count = trace::specialize(&self.shape()?.element_count())? as usize;
        ensure!(count <= MOST_LISTED, Value, "{count} elements are too many for sizes or axes");
        Ok(count)
    }

    /// Its elements as sizes. Those that depend on data are measured, and so must not be negative.
    pub(crate) fn sizes(&self) -> Result<Vec<Size>> {
        let count = self.list_len()?;
        self.known_sizes()?.map(Ok).unwrap_or_else(|| {
            let flat = self.tensor()?.astype(DType::I64)?.flat()?;
            (0..count).map(|at| flat.at(0, at)?.to_size()).collect()
        })
    }

    /// The same structure, with another tensor for each of its own.
    pub fn map_tensors(&self, change: &mut dyn FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(match self {
            Self::Codes(codes, narrow) => Self::Codes(change(codes.clone())?, *narrow),
            Self::Sequence(items) => {
                Self::Sequence(items.iter().map(|item| item.map_tensors(change)).collect::<Result<_>>()?)
            }
            Self::Sparse(sparse) => {
                let (values, coordinates) = (change(sparse.values.clone())?, change(sparse.coordinates.clone())?);
                Self::Sparse(Arc::new(Sparse { values, coordinates, shape: sparse.shape.clone() }))
            }
            Self::Rounded(rounded) => rounded.stored.map_tensors(change)?,
            Self::Strings(_) | Self::Absent => self.clone(),
            _ => change(self.tensor()?)?.into(),
        })
    }

    /// Returns once it has been computed, if it is not part of a trace.
    pub(crate) fn wait(&self) -> Result<()> {
        match self {
            Self::Tensor(tensor) | Self::Codes(tensor, _) if !tensor.is_traced() => tensor.wait(),
            _ => Ok(()),
        }
    }
}
