//! Reductions, scans, sorting and indexing.

use pelton_ir::{Axes, Combine, DType, Extreme, Op, Reduction};

use crate::operand::Operand;
use crate::{WIDTHS, check};

fn for_each_shape(visit: impl Fn(DType, [usize; 3])) {
    for width in WIDTHS {
        visit(DType::F32, [2, 19, width]);
    }
    for dims in [[1, 3, 1025], [2, 1027, 3], [1, 131, 257]] {
        visit(DType::F32, dims);
    }
    for dtype in [DType::Bool, DType::I8, DType::BF16, DType::I32, DType::F64] {
        [[1, 1, 1], [2, 5, 67]].into_iter().for_each(|dims| visit(dtype, dims));
    }
}

#[test]
fn reductions() {
    for_each_shape(|dtype, dims| {
        let x = [Operand::new(dtype, &dims)];
        for reduction in [Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min] {
            for axes in [Axes::one(1), Axes::one(2), [0, 2].into_iter().collect(), Axes::all(3)] {
                check(Op::Reduce { reduction, axes, keep_dims: false }, &x);
            }
        }
    });
}

#[test]
fn lines() {
    for_each_shape(|dtype, dims| {
        let x = [Operand::new(dtype, &dims)];
        for (axis, extreme) in [(1, Extreme::Min), (2, Extreme::Max)] {
            check(Op::ArgReduce { extreme, axis }, &x);
            check(Op::Scan { reduction: Reduction::Sum, axis }, &x);
            check(Op::ArgSort { axis, descending: axis == 1 }, &x);
        }
    });
}

#[test]
fn searches() {
    for len in WIDTHS {
        let sorted = Operand::of(DType::F32, &[len], |at| at as i64 / 2);
        check(Op::SearchSorted { after_equals: len % 2 == 0 }, &[sorted, Operand::float(&[len])]);
        let mask = Operand::of(DType::Bool, &[len], |at| i64::from(at % 2 == 0));
        check(Op::Nonzero { count: len.div_ceil(2).into() }, &[mask]);
        check(Op::CheckIndex { len: len.into(), from_end_if_negative: true }, &[Operand::indices(&[len], len)]);
    }
}

#[test]
fn gathers_and_scatters_of_elements_and_of_rows() {
    for_each_shape(|dtype, dims| {
        let x = Operand::new(dtype, &dims);
        for axis in [1, 2] {
            let [mut picked, mut rows] = [dims, [1; 3]];
            (picked[axis], rows[axis]) = (35, 35);
            let updates = Operand::new(dtype, &picked);
            for indices in [picked, rows].map(|shape| Operand::indices(&shape, dims[axis])) {
                check(Op::Gather { axis }, &[x.clone(), indices.clone()]);
                for combine in [Combine::Replace, Combine::Add] {
                    check(Op::Scatter { axis, combine }, &[x.clone(), indices.clone(), updates.clone()]);
                }
            }
        }
    });
}
