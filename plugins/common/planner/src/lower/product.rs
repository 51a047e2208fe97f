//! Sums of products, which is what matrix products and convolutions are.
//!
//! Each function takes an *epilogue*: a map on the grid of the sums, whose total says what becomes of each.

use pelton_ir::{Composite, DType, Op, Reduction, Result, lookup};

use super::{Planner, no_kernel};
use crate::expr::Expr;
use crate::kernel::{Kernel, Map, Product, Tiling};
use crate::view::checked_count;
use crate::{View, count};

/// With so few rows or columns a tile would be nearly empty, and a plain reduction does better.
pub(super) const THIN: usize = 2;
/// The terms that one thread sums. The depth is split beyond the most, and down to the fewest while the GPU has room.
const MOST_TERMS: usize = 4096;
const FEWEST_TERMS: usize = 128;
/// The threads that keep a large GPU busy.
pub(super) const THREADS_TO_FILL: usize = 1 << 16;

const HUGE: Tiling = Tiling { sides: [16, 16], patches: [2, 2], slab: 16 };
const LARGE: Tiling = Tiling { sides: [8, 16], patches: [2, 1], slab: 16 };
const SMALL: Tiling = Tiling { sides: [8, 8], patches: [1, 1], slab: 16 };
const WIDE: Tiling = Tiling { sides: [4, 16], ..SMALL };
const TALL: Tiling = Tiling { sides: [16, 4], ..SMALL };

impl Planner<'_> {
    /// The epilogue's total is the operation's result, which has this dtype.
    pub(super) fn product(&mut self, op: &Op, operands: &[View], dtype: DType, epilogue: &Map) -> Result<()> {
        let planned = lookup!((op, operands), {
            _ if epilogue.dims.contains(&0) => (),
            (Op::MatMul | Op::IntegerMatMul, [a, b]) => self.matmul([a, b], None, dtype, epilogue)?,
            (Op::Composite(Composite::Linear), [x, weight, bias @ ..]) => {
                self.linear(x, weight, bias.first(), dtype, epilogue)?;
            }
            (&Op::Composite(Composite::QuantizedLinear { scheme, transposed, rounds }), [x, rest @ ..]) => {
                self.quantized_linear(scheme, x, rest, [transposed, rounds], epilogue)?;
            }
            (Op::ConvWeightGrad { conv, .. }, [x, y]) => {
                self.conv_weight_grad(conv, x, y, &of_sums(epilogue, dtype, None, 0))?;
            }
            (Op::Composite(Composite::IntegerConv(conv)), [x, weight, zero, bias]) => {
                let [levels, zero] = [x, &zero.broadcast(x.dims())].map(|bytes| Expr::load(bytes).cast(DType::I32));
                let centered = self.compute(x.dims(), &(levels - zero).cast(DType::I16))?;
                self.conv(conv, &centered, weight, &of_sums(epilogue, dtype, Some(bias), 1))?;
            }
            (_, [x, weight, bias @ ..]) if op.as_convolution().is_some() => {
                let (conv, is_transposed) = op.as_convolution().expect("the guard has asked");
                let plan = if is_transposed { Self::conv_transpose } else { Self::conv };
                plan(self, conv, x, weight, &of_sums(epilogue, dtype, bias.first(), 1))?;
            }
        });
        planned.ok_or_else(|| no_kernel(op))
    }

    pub(super) fn linear(
        &mut self,
        x: &View,
        weight: &View,
        bias: Option<&View>,
        dtype: DType,
        epilogue: &Map,
    ) -> Result<()> {
        if x.layout.rank() > 1 {
            return self.matmul([x, &weight.select([1, 0])], bias, dtype, epilogue);
        }
        self.linear(&x.unsqueezed(), weight, bias, dtype, &Map { dims: vec![1, epilogue.dims[0]], ..epilogue.clone() })
    }

    fn matmul(&mut self, [a, b]: [&View; 2], bias: Option<&View>, dtype: DType, epilogue: &Map) -> Result<()> {
        let (dims, depth) = (&epilogue.dims, a.dims()[a.layout.rank() - 1]);
        let [rows, columns] = [dims.len() - 2, dims.len() - 1];
        let a = a.broadcast(&[&dims[..columns], &[depth]].concat());
        let b = b.broadcast(&[&dims[..rows], &[depth, dims[columns]]].concat());
        if self.suits_gemm([&a, &b], dtype) {
            return self.gemm([a, b], bias, epilogue);
        }
        let grid = [dims, &[depth][..]].concat();
        let operand = |x: &View, last: [usize; 2]| {
            let axes: Vec<_> = (0..rows).chain(last).collect();
            Expr::load(&x.spread(&grid, &axes)).cast(accumulator(dtype))
        };
        let operands = [operand(&a, [rows, dims.len()]), operand(&b, [dims.len(), columns])];
        self.contract(&grid, operands, of_sums(epilogue, dtype, bias, columns))
    }

    /// The grid has the axes of the epilogue, and then those that are summed. The operands have the dtype of the sums.
    pub(super) fn contract(&mut self, dims: &[usize], mut operands: [Expr; 2], epilogue: Map) -> Result<()> {
        let (rank, dtype) = (epilogue.dims.len(), operands[0].dtype);
        let axes: Vec<_> = (0..rank).filter(|&axis| dims[axis] > 1).collect();
        let mut layouts = operands.each_ref().map(|operand| operand.layouts(dims));
        let is_fixed = |layouts: &[crate::Layout], axis: usize| layouts.iter().all(|layout| layout.strides[axis] == 0);
        // Neighbouring threads have neighbouring columns, so those should be the innermost axis of the sums.
        if axes.last().is_some_and(|&axis| is_fixed(&layouts[1], axis)) {
            operands.reverse();
            layouts.reverse();
        }
        let (rows, others): (Vec<_>, Vec<_>) = axes.iter().partition(|&&axis| is_fixed(&layouts[1], axis));
        let (columns, batch): (Vec<_>, Vec<_>) = others.iter().partition(|&&axis| is_fixed(&layouts[0], axis));
        let depth: Vec<_> = (rank..dims.len()).collect();
        let [matrices, down, across] =
            [&batch, &rows, &columns].map(|axes| axes.iter().map(|&axis| dims[axis]).product::<usize>());
        if down.min(across) <= THIN || dims.contains(&0) {
            let [left, right] = operands;
            return self.reduce(
                Map::new(dims, Vec::new()),
                &depth,
                vec![(Reduction::Sum, left * right)],
                epilogue.stores,
            );
        }

        let terms = checked_count(&dims[rank..])?;
        let threads = |it: &Tiling| matrices * down.div_ceil(it.len(0)) * across.div_ceil(it.len(1)) * it.threads();
        let fills = |it: &Tiling, times: usize| {
            down.min(across) >= it.len(0) && threads(it) * (terms / FEWEST_TERMS).max(1) >= times * THREADS_TO_FILL / 8
        };
        let tiling = match dtype.bytes() {
            // Large tiles of 64-bit words would need more shared memory than every GPU has.
            4 if fills(&HUGE, 32) && count(&epilogue.dims) >= 1 << 21 => HUGE,
            4 if fills(&LARGE, 1) => LARGE,
            _ if down <= WIDE.len(0) && across >= WIDE.len(1) => WIDE,
            _ if across <= TALL.len(1) && down >= TALL.len(0) => TALL,
            _ => SMALL,
        };
        let parts = (THREADS_TO_FILL / threads(&tiling)).min(terms / FEWEST_TERMS).max(terms.div_ceil(MOST_TERMS));
        self.in_parts(parts, &[(Reduction::Sum, dtype)], epilogue, |results| {
            Kernel::Product(Product { dims: dims.to_vec(), operands, batch, rows, columns, depth, tiling, results })
        })
    }
}

/// The epilogue of the sums themselves, from that of a result which has a bias along an axis and is then rounded.
pub(super) fn of_sums(epilogue: &Map, dtype: DType, bias: Option<&View>, axis: usize) -> Map {
    let add = |sum: Expr, bias: &View| &sum + Expr::load(&bias.spread(&epilogue.dims, &[axis])).cast(sum.dtype);
    epilogue.given(&[bias.into_iter().fold(Expr::total(0, accumulator(dtype)), add).cast(dtype)])
}

/// Integers are summed without a sign and wrap once at the end, which gives the same as wrapping at each step.
pub(super) fn accumulator(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_float() => dtype.widened(),
        DType::I64 | DType::U64 => DType::U64,
        _ => DType::U32,
    }
}
