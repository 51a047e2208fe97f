//! Sums of products of two strided views, which is what matrix products and convolutions are.

use pelton_ir::{Convolution, DType, Op, Reduction, Result, Scalar, TensorType, lookup};

use super::{Planner, no_kernel};
use crate::expr::Expr;
use crate::kernel::{Kernel, Product};
use crate::view::checked_count;
use crate::{Layout, View, word_bytes};

/// With so few rows or columns a tile would be nearly empty, and a plain reduction does better.
const THIN: usize = 2;
const SMALL_SIDE: usize = 8;
const LARGE_SIDE: usize = 16;
/// The terms that one thread sums. The depth is split beyond the most, and down to the fewest while the GPU has room.
const MOST_TERMS: usize = 4096;
const FEWEST_TERMS: usize = 256;
const WORKGROUPS_TO_FILL: usize = 256;

impl Planner {
    pub(super) fn sums_of_products(&mut self, op: &Op, [a, b]: [&View; 2], ty: &TensorType) -> Result<View> {
        let result = self.allocate_as(ty)?;
        let planned = lookup!(op, {
            _ if a.is_empty() || b.is_empty() || result.is_empty() => self.fill(&result, Scalar::Int(0)),
            Op::Conv(conv) => self.conv(conv, a, b, &result)?,
            Op::ConvTranspose { conv, .. } => self.conv_transpose(conv, a, b, &result)?,
            Op::ConvWeightGrad { conv, .. } => self.conv_weight_grad(conv, a, b, &result)?,
            Op::MatMul | Op::IntegerMatMul => self.matmul(a, b, &result)?,
        });
        planned.map(|()| result).ok_or_else(|| no_kernel(op))
    }

    pub(super) fn integer_conv(&mut self, conv: &Convolution, operands: [&View; 4], ty: &TensorType) -> Result<View> {
        let [x, weight, zero, bias] = operands;
        let [levels, zero] = [x, &zero.broadcast(x.dims())].map(|bytes| Expr::load(bytes).cast(DType::I32));
        let centered = self.compute(x.dims(), &(levels - zero))?;
        let sums = self.sums_of_products(&Op::Conv(conv.clone()), [&centered, weight], ty)?;
        let spread =
            sums.dims().iter().enumerate().map(|(axis, &len)| if axis == 1 { bias.layout.axis(0) } else { (len, 0) });
        let bias = bias.with(Layout::of_axes(bias.layout.offset, spread));
        self.compute(sums.dims(), &(Expr::load(&sums) + Expr::load(&bias)))
    }

    fn matmul(&mut self, a: &View, b: &View, target: &View) -> Result<()> {
        let (batch, depth) = (&target.dims()[..target.layout.rank() - 2], a.dims()[a.layout.rank() - 1]);
        let [rows, columns] = [0, 1].map(|axis| target.dims()[batch.len() + axis]);
        let (a, b) =
            (a.broadcast(&[batch, &[rows, depth]].concat()), b.broadcast(&[batch, &[depth, columns]].concat()));
        let spread = |x: &View, last: [(usize, i64); 3]| {
            x.with(Layout::of_axes(x.layout.offset, x.layout.axes().take(batch.len()).chain(last)))
        };
        let (first, second) = (batch.len(), batch.len() + 1);
        let left = spread(&a, [a.layout.axis(first), (columns, 0), a.layout.axis(second)]);
        let right = spread(&b, [(rows, 0), b.layout.axis(second), b.layout.axis(first)]);
        self.contract([left, right], target)
    }

    /// The operands have the target's axes, and then those that are summed.
    pub(super) fn contract(&mut self, mut operands: [View; 2], target: &View) -> Result<()> {
        let (rank, dims) = (target.layout.rank(), operands[0].dims().to_vec());
        let axes: Vec<_> = (0..rank).filter(|&axis| dims[axis] > 1).collect();
        // Neighbouring threads have neighbouring columns, so those should be the target's innermost axis.
        if axes.last().is_some_and(|&axis| operands[1].layout.strides[axis] == 0) {
            operands.reverse();
        }
        let is_fixed = |operand: usize, axis: usize| operands[operand].layout.strides[axis] == 0;
        let (rows, others): (Vec<_>, Vec<_>) = axes.iter().partition(|&&axis| is_fixed(1, axis));
        let (columns, batch) = others.iter().partition(|&&axis| is_fixed(0, axis));
        let mut product = Product {
            operands,
            batch,
            rows,
            columns,
            depth: (rank..dims.len()).collect(),
            side: SMALL_SIDE,
            accumulator: accumulator(target.dtype),
            target: target.clone(),
        };

        let narrowest = product.count(&product.rows).min(product.count(&product.columns));
        if narrowest <= THIN {
            let [left, right] =
                product.operands.each_ref().map(|operand| Expr::load(operand).cast(product.accumulator));
            return self.reduce_into(target, &dims, &product.depth, Reduction::Sum, &(left * right));
        }
        // Large tiles of 64-bit words would need more shared memory than every GPU has.
        if narrowest >= LARGE_SIDE * Product::PATCH && word_bytes(target.dtype) == 4 {
            product.side = LARGE_SIDE;
        }
        let depth = checked_count(&dims[rank..])?;
        let tiles = product.count(&product.batch) * product.tiles(&product.rows) * product.tiles(&product.columns);
        let parts = (WORKGROUPS_TO_FILL / tiles).min(depth / FEWEST_TERMS).max(depth.div_ceil(MOST_TERMS));
        let parts = self.parts_of(target, parts, product.accumulator)?;
        self.launch(Kernel::Product(Product { target: parts.clone(), ..product }));
        self.join_parts(&parts, Reduction::Sum, target)
    }
}

/// Narrow integers wrap once at the end, which gives the same as wrapping at each step.
fn accumulator(dtype: DType) -> DType {
    match dtype {
        DType::I8 | DType::I16 => DType::I32,
        DType::U8 | DType::U16 => DType::U32,
        _ => dtype.widened(),
    }
}
