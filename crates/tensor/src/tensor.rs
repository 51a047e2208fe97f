use std::fmt;
use std::sync::Arc;

use pelton_device::{Array, DeviceHandle};
use pelton_ir::{Axes, DType, Op, Result, Shape, TensorType, ensure, error};

use crate::autograd::Edge;
use crate::trace::Traced;

/// An immutable value, with its place on the tape. Cloning is cheap. What can change is a [`Handle`](crate::Handle).
#[derive(Clone)]
pub struct Tensor {
    pub(crate) data: Data,
    pub(crate) edge: Option<Edge>,
}

#[derive(Clone)]
pub(crate) enum Data {
    Array(Arc<Array>),
    Traced(Arc<Traced>),
}

impl Data {
    pub fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Array(a), Self::Array(b)) => Arc::ptr_eq(a, b),
            (Self::Traced(a), Self::Traced(b)) => Arc::ptr_eq(a, b),
            _ => false,
        }
    }

    /// Whether it only holds the place of a view whose base has changed.
    #[inline]
    pub fn is_outdated(&self) -> bool {
        matches!(self, Self::Traced(traced) if traced.is_outdated())
    }
}

impl Tensor {
    #[inline]
    pub fn ty(&self) -> &TensorType {
        match &self.data {
            Data::Array(array) => array.ty(),
            Data::Traced(traced) => &traced.ty,
        }
    }

    #[inline]
    pub fn device(&self) -> &DeviceHandle {
        match &self.data {
            Data::Array(array) => array.device(),
            Data::Traced(traced) => &traced.device,
        }
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.ty().dtype
    }

    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.ty().shape
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.ty().rank()
    }

    #[inline]
    pub fn requires_grad(&self) -> bool {
        self.edge.is_some()
    }

    /// Whether it only stands for a value, in a trace.
    #[inline]
    pub fn is_traced(&self) -> bool {
        matches!(self.data, Data::Traced(_))
    }

    /// Whether both are the very same result, whatever their places on the tape.
    pub fn is(&self, other: &Self) -> bool {
        self.data.is(&other.data)
    }

    /// Whether reading it would return at once.
    pub fn is_ready(&self) -> bool {
        matches!(&self.data, Data::Array(array) if array.is_complete())
    }

    /// The same value, off the tape.
    #[must_use]
    #[inline]
    pub fn detach(&self) -> Self {
        self.data.clone().into()
    }

    /// Counts a negative axis from the end.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        let rank = self.rank() as i64;
        let found = (-rank..rank).contains(&axis).then(|| axis.rem_euclid(rank) as usize);
        found.ok_or_else(|| error!(Axis, "axis {axis} is out of range for shape {}", self.shape()))
    }

    pub fn axes(&self, axes: &[i64]) -> Result<Axes> {
        let set = axes.iter().map(|&axis| self.axis(axis)).collect::<Result<Axes>>()?;
        ensure!(set.iter().count() == axes.len(), Value, "the axes {axes:?} name an axis of {} twice", self.shape());
        Ok(set)
    }

    /// A traced tensor has none.
    #[inline]
    pub fn array(&self) -> Result<&Arc<Array>> {
        match &self.data {
            Data::Array(array) => Ok(array),
            Data::Traced(traced) => Err(traced.has_no_value()),
        }
    }

    /// The same tensor, in memory that no other library can change while we keep it.
    #[inline]
    pub fn unshared(&self) -> Result<Self> {
        match &self.data {
            Data::Array(array) if array.is_shared() => {
                Ok(Self { edge: self.edge.clone(), ..self.detach().then(&Op::Copy)? })
            }
            _ => Ok(self.clone()),
        }
    }
}

impl From<Data> for Tensor {
    #[inline]
    fn from(data: Data) -> Self {
        Self { data, edge: None }
    }
}

impl From<Arc<Array>> for Tensor {
    #[inline]
    fn from(array: Arc<Array>) -> Self {
        Data::Array(array).into()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} on {})", self.ty(), self.device())
    }
}
