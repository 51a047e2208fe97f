//! Reductions, scans, sorting and searching.

use pelton_ir::{Axes, DType, Extreme, Op, Reduction, Result, Shape, Size};

use super::Operand;
use crate::dispatch::apply_one;
use crate::{Tensor, trace};

impl Tensor {
    /// Sums and products of bool and of integers are 64 bits wide.
    pub fn reduce(&self, reduction: Reduction, axes: Axes, keep_dims: bool) -> Result<Self> {
        self.as_accumulator(reduction)?.then(&Op::Reduce { reduction, axes, keep_dims })
    }

    pub fn scan(&self, reduction: Reduction, axis: usize) -> Result<Self> {
        self.as_accumulator(reduction)?.then(&Op::Scan { reduction, axis })
    }

    fn as_accumulator(&self, reduction: Reduction) -> Result<Self> {
        match self.dtype() {
            dtype if dtype.is_float() || matches!(reduction, Reduction::Max | Reduction::Min) => Ok(self.clone()),
            dtype => self.astype(if dtype.is_unsigned() { DType::U64 } else { DType::I64 }),
        }
    }

    pub fn sum_all(&self) -> Result<Self> {
        self.reduce(Reduction::Sum, Axes::all(self.rank()), false)
    }

    pub fn mean(&self, axes: Axes, keep_dims: bool) -> Result<Self> {
        let x = self.as_float()?;
        let sum = x.astype(x.dtype().widened())?.reduce(Reduction::Sum, axes, keep_dims)?;
        sum.div(axes.iter().fold(Size::ONE, |count, axis| count * &self.shape()[axis]))?.astype(x.dtype())
    }

    /// The adjoint of broadcasting from `shape`.
    pub(crate) fn sum_to(&self, shape: &Shape) -> Result<Self> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let added = self.rank() - shape.len();
        let was_spread = |&axis: &usize| {
            axis < added || (shape[axis - added] != self.shape()[axis] && trace::is_one(&shape[axis - added]))
        };
        self.reduce(Reduction::Sum, (0..self.rank()).filter(was_spread).collect(), false)?.reshape(shape.clone())
    }

    pub fn arg_reduce(&self, extreme: Extreme, axis: usize, keep_dims: bool) -> Result<Self> {
        let positions = self.then(&Op::ArgReduce { extreme, axis })?;
        positions.reshape(self.shape().reduced(Axes::one(axis), keep_dims))
    }

    pub fn argsort(&self, axis: usize, descending: bool) -> Result<Self> {
        self.then(&Op::ArgSort { axis, descending })
    }

    /// Where `values` belong in this sorted tensor.
    pub fn search_sorted(&self, values: Operand<'_>, after_equals: bool) -> Result<Self> {
        let dtype = values.common_dtype(&self.into())?;
        apply_one(&Op::SearchSorted { after_equals }, &[&self.astype(dtype)?, &*values.into_dtype(dtype)?])
    }

    /// The row-major positions of the elements that are not zero. Their number depends on the data.
    pub fn flat_nonzero(&self) -> Result<Self> {
        let mask = self.astype(DType::Bool)?;
        mask.then(&Op::Nonzero { count: mask.sum_all()?.to_size()? })
    }
}
