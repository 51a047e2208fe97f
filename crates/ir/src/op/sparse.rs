//! Products of block-sparse matrices: their shape rules, their cost, and their decompositions into gathers and scatters.

use super::checks::{has_dtype, per_element};
use super::sketch::Expr;
use super::{Combine, Compressed, Op};
use crate::{DType, Result, Size, TensorType, ensure};

pub(super) fn product_type(
    addend: &TensorType,
    blocks: &TensorType,
    dense: &TensorType,
    indices: [&TensorType; 2],
    compressed: Compressed,
) -> Result<TensorType> {
    let expected = blocks_between(addend, dense, indices, compressed)?;
    ensure!(blocks.may_equal(&expected), Value, "the stored values must be {expected}, not {blocks}");
    Ok(addend.clone())
}

/// The type `(n, h, w)` of the blocks that join rows `(R, h, N)` to columns `(C, w, N)`.
pub(super) fn blocks_between(
    left: &TensorType,
    right: &TensorType,
    [rows, columns]: [&TensorType; 2],
    compressed: Compressed,
) -> Result<TensorType> {
    let dtype = left.dtype;
    ensure!(dtype == right.dtype && dtype != DType::Bool, DType, "needs one numeric dtype, not {left} and {right}");
    ensure!(
        left.rank() == 3 && right.rank() == 3 && left.shape[2].may_equal(&right.shape[2]),
        Value,
        "the dense operands must be (R, h, N) and (C, w, N), not {left} and {right}"
    );
    ensure!(rows.rank() == 1 && columns.rank() == 1, Value, "the indices must be 1-d, not {rows} and {columns}");
    let count = if compressed == Compressed::Rows { &columns.shape[0] } else { &rows.shape[0] };
    for (indices, dense, axis) in [(rows, left, Compressed::Rows), (columns, right, Compressed::Columns)] {
        has_dtype("the indices", indices, DType::I64)?;
        let len = if compressed == axis { &dense.shape[0] + Size::ONE } else { count.clone() };
        ensure!(indices.shape[0].may_equal(&len), Value, "needs {len} indices, not {indices}");
    }
    Ok(TensorType::new(dtype, [count.clone(), left.shape[1].clone(), right.shape[1].clone()]))
}

/// Each stored element meets a row of `N` dense elements.
pub(super) fn cost(blocks: &TensorType, dense: &TensorType) -> usize {
    per_element(blocks, &dense.shape[2..])
}

pub(super) fn product<'a>(
    addend: Expr<'a>,
    blocks: Expr<'a>,
    dense: Expr<'a>,
    indices: [Expr<'a>; 2],
    compressed: Compressed,
) -> Expr<'a> {
    let [rows, columns] = positions([addend, dense], indices, compressed);
    let factors = take(dense, columns);
    let terms = if blocks.shape()[2] == Size::ONE { blocks * factors } else { blocks.matmul(factors) };
    addend.beside(Op::Scatter { axis: 0, combine: Combine::Add }, &[addend, rows, terms])
}

pub(super) fn sampled<'a>(left: Expr<'a>, right: Expr<'a>, indices: [Expr<'a>; 2], compressed: Compressed) -> Expr<'a> {
    let [rows, columns] = positions([left, right], indices, compressed);
    let (left, right) = (take(left, rows), take(right, columns));
    match right.shape()[1] == Size::ONE {
        true => (left * right).sum(left.last_axis()),
        false => left.matmul(right.transposed()),
    }
}

fn take<'a>(x: Expr<'a>, positions: Expr<'a>) -> Expr<'a> {
    x.beside(Op::Gather { axis: 0 }, &[x, positions])
}

/// Gives the checked row and column of each block, in the shape `(n, 1, 1)`.
fn positions<'a>(dense: [Expr<'a>; 2], indices: [Expr<'a>; 2], compressed: Compressed) -> [Expr<'a>; 2] {
    let count = indices[usize::from(compressed == Compressed::Rows)].shape()[0].clone();
    std::array::from_fn(|axis| {
        let mut each = indices[axis];
        if compressed == [Compressed::Rows, Compressed::Columns][axis] {
            each = each.beside(Op::SearchSorted { after_equals: true }, &[each, each.iota(&count)]) - each.number(1);
        }
        let check = Op::CheckIndex { len: dense[axis].shape()[0].clone(), from_end_if_negative: false };
        each.then(check).unsqueeze_last().unsqueeze_last()
    })
}
