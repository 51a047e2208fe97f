//! Loops over elements: alone, fused, and those that make or move them.

use pelton_ir::{
    Activation, Axes, BinaryOp, Combine, CompareOp, Composite, DType, Distribution, Op, Reduction, Span, TensorType,
    UnaryOp, Window,
};

use crate::graphs::op;
use crate::operand::Operand;
use crate::{WIDTHS, check, check_fused};

/// Past one tile, past the size from which tiles are planned, and past that from which threads share the work.
const LARGE: [&[usize]; 5] = [&[1025], &[4099], &[67, 65], &[3, 37, 41], &[131, 257]];
const ACTIVATIONS: [Activation; 5] =
    [Activation::Relu, Activation::Sigmoid, Activation::Silu, Activation::Gelu, Activation::GeluTanh];

/// Only float32 has loops of its own for most operations, so it gets every width.
fn for_each_operand(visit: impl Fn(&Operand)) {
    for dtype in DType::ALL {
        let lens = if dtype == DType::F32 { &WIDTHS[..] } else { &[1, 15, 65] };
        lens.iter().for_each(|&len| visit(&Operand::new(dtype, &[len])));
    }
}

#[test]
fn every_function() {
    for_each_operand(|x| {
        let (kind, pair) = (x.ty.dtype.kind(), [x.clone(), x.clone()]);
        UnaryOp::ALL.iter().filter(|op| op.accepts(kind)).for_each(|&op| check(Op::Unary(op), &pair[..1]));
        BinaryOp::ALL.iter().filter(|op| op.accepts(kind)).for_each(|&op| check(Op::Binary(op), &pair));
        CompareOp::ALL.iter().for_each(|&op| check(Op::Compare(op), &pair));
        DType::ALL.into_iter().for_each(|dtype| check(Op::Cast(dtype), &pair[..1]));
        check(Op::Select, &[Operand::new(DType::Bool, &[x.ty.known_elements()]), x.clone(), x.clone()]);
        if x.ty.dtype.is_float() {
            ACTIVATIONS.into_iter().for_each(|activation| check(Composite::Activation(activation), &pair[..1]));
            ACTIVATIONS.into_iter().for_each(|activation| check(Composite::ActivationGrad(activation), &pair));
            check(Composite::TanhGrad, &pair);
        }
    });
}

#[test]
fn tiles_and_broadcasts_of_each_element_size() {
    let small = WIDTHS.map(|width| [33, width]);
    for dims in small.iter().map(|dims| &dims[..]).chain(LARGE) {
        for dtype in [DType::U8, DType::F16, DType::BF16, DType::F32, DType::F64] {
            let (x, last) = (Operand::new(dtype, dims), dims.len() - 1);
            let column = [&dims[..last], &[1]].concat();
            for other in [dims, &dims[last..], &column, &[]] {
                check(Op::Binary(BinaryOp::Add), &[x.clone(), Operand::new(dtype, other)]);
            }
            for op in [Op::Copy, Op::Cast(DType::F32), Op::Cast(DType::F16)] {
                check(op, std::slice::from_ref(&x));
            }
        }
    }
}

#[test]
fn windows_and_concatenations() {
    for width in WIDTHS {
        for dtype in [DType::U8, DType::BF16, DType::F32, DType::I64] {
            let x = Operand::new(dtype, &[5, width]);
            let backwards = Span { step: -1, ..Span::new(width - 1, width) };
            let every_other = Span { step: 2, ..Span::new((width - 1) % 2, width.div_ceil(2)) };
            for span in [backwards, every_other, Span::new(width / 2, width - width / 2)] {
                let update = Operand::new(dtype, &[5, span.len.known().unwrap()]);
                let window = Window::along(&x.ty.shape, 1, span);
                check(Op::Slice(window.clone()), std::slice::from_ref(&x));
                for combine in [Combine::Replace, Combine::Add] {
                    check(Op::SliceUpdate { window: window.clone(), combine }, &[x.clone(), update.clone()]);
                }
            }
            (0..2).for_each(|axis| check(Op::Concat { axis }, &[x.clone(), x.clone()]));
        }
    }
}

#[test]
fn fills_and_random_numbers() {
    let bernoulli = Distribution::Bernoulli { probability: 0.5, value: 2.0 };
    for len in WIDTHS.into_iter().chain([1023, 1025, 8193]) {
        let random = |distribution, ty| check(Op::Random { distribution, ty }, &[Operand::new(DType::U64, &[2])]);
        check(Op::Iota { len: len.into() }, &[]);
        random(Distribution::Integer { low: -3, high: 9 }, TensorType::new(DType::I64, [len]));
        for ty in [DType::F16, DType::BF16, DType::F32, DType::F64].map(|dtype| TensorType::new(dtype, [len])) {
            check(Op::Full { value: 1i64.into(), ty: ty.clone() }, &[]);
            [Distribution::Uniform, Distribution::Normal, bernoulli]
                .into_iter()
                .for_each(|one| random(one, ty.clone()));
        }
    }
}

#[test]
fn fused_loops_with_each_ending() {
    for dims in WIDTHS.map(|width| [35, width]).into_iter().chain([[3, 1025], [67, 65], [131, 257]]) {
        let sum = |axes| Op::Reduce { reduction: Reduction::Sum, axes, keep_dims: false };
        let max = Op::Reduce { reduction: Reduction::Max, axes: Axes::one(1), keep_dims: false };
        let endings = [Op::Cast(DType::F16), sum(Axes::one(0)), sum(Axes::one(1)), sum(Axes::all(2)), max];
        for dtype in [DType::F32, DType::BF16] {
            let operands = [&dims[..], &dims[1..], &[dims[0], 1]].map(|dims| Operand::new(dtype, dims));
            for ending in endings.iter().chain([&Op::Concat { axis: 1 }]) {
                check_fused(&operands, |b, v| {
                    let shifted = op(b, Op::Binary(BinaryOp::Add), &[v[0], v[1]]);
                    let bent = op(b, Op::Unary(UnaryOp::Tanh), &[shifted]);
                    let parts = [op(b, Op::Binary(BinaryOp::Mul), &[bent, v[2]]), bent];
                    vec![op(b, ending.clone(), &parts[..if matches!(ending, Op::Concat { .. }) { 2 } else { 1 }])]
                });
            }
        }
    }
}
