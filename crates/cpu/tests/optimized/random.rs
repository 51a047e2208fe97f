//! Random graphs over two symbolic sizes.

use pelton_ir::DType::{BF16, Bool, F16, F32, F64, I8, I64, U8};
use pelton_ir::{
    Activation, Axes, BinaryOp, Bindings, Combine, CompareOp, Composite, DType, GraphBuilder, NodeKind, Op, Reduction,
    Shape, Size, Span, Symbol, TensorType, UnaryOp, ValueId, Window,
};

use crate::{Dice, apply, assert_unchanged};

const DTYPES: &[DType] = &[F32, F32, F32, F32, F64, F16, BF16, I64, I8, U8, Bool];

struct Author {
    dice: Dice,
    builder: GraphBuilder,
    values: Vec<ValueId>,
}

impl Author {
    fn ty(&self, value: ValueId) -> TensorType {
        self.builder.type_of(value).tensor().unwrap().clone()
    }

    /// Most often a recent one, so that chains form.
    fn value(&mut self) -> ValueId {
        let reach = if self.dice.below(3) == 0 { self.values.len() } else { 3 };
        self.dice.pick(&self.values[self.values.len() - reach..])
    }

    fn full(&mut self, dtype: DType, shape: Shape) -> ValueId {
        let numbers: &[f64] = if dtype.is_float() {
            &[0.0, -0.0, 1.0, 1.0, 0.5, -2.0, f64::NAN, f64::INFINITY, -3e38, 1e-40]
        } else {
            &[0.0, 1.0, 3.0]
        };
        apply(
            &mut self.builder,
            Op::Full { value: self.dice.pick(numbers).into(), ty: TensorType::new(dtype, shape) },
            &[],
        )
    }

    /// A value of this dtype that broadcasts to the shape, or has that very shape.
    fn partner(&mut self, dtype: DType, shape: &Shape, may_broadcast: bool) -> ValueId {
        let fits = |other: &Shape| {
            let mut pairs = other.iter().rev().zip(shape.iter().rev());
            other == shape
                || (may_broadcast && other.len() <= shape.len() && pairs.all(|(a, b)| a == b || *a == Size::ONE))
        };
        for _ in 0..6 {
            let value = self.value();
            match self.ty(value) {
                ty if !fits(&ty.shape) => {}
                ty if ty.dtype == dtype => return value,
                _ => return apply(&mut self.builder, Op::Cast(dtype), &[value]),
            }
        }
        let is_scalar = may_broadcast && self.dice.below(4) > 0;
        self.full(dtype, if is_scalar { Shape::default() } else { shape.clone() })
    }

    fn elementwise(&mut self, x: ValueId) -> (Op, Vec<ValueId>) {
        use {Activation::*, BinaryOp::*};
        let TensorType { dtype, shape } = self.ty(x);
        let activation = self.dice.pick(&[Relu, Sigmoid, Silu, Gelu, GeluTanh]);
        let (other, twin) = (self.partner(dtype, &shape, true), self.partner(dtype, &shape, false));
        let pair = if self.dice.below(2) == 0 { vec![x, other] } else { vec![other, x] };
        match self.dice.below(12) {
            0 => (Op::Unary(self.dice.pick(UnaryOp::ALL)), vec![x]),
            1 => (Op::Unary(UnaryOp::Neg), vec![x]),
            2 => (Op::Cast(self.dice.pick(DTYPES)), vec![x]),
            3 => (Op::Compare(self.dice.pick(CompareOp::ALL)), pair),
            4 => (Op::Select, [vec![self.partner(Bool, &shape, true)], pair].concat()),
            5 => (Composite::Activation(activation).into(), vec![x]),
            6 => (self.dice.pick(&[Composite::ActivationGrad(activation), Composite::TanhGrad]).into(), vec![x, twin]),
            7 => (Op::Binary(self.dice.pick(&[FloorDiv, Rem, Pow, Max, Min, Hypot, And, Xor, Shl])), pair),
            _ => (Op::Binary(self.dice.pick(&[Add, Sub, Mul, Div])), pair),
        }
    }

    fn structural(&mut self, x: ValueId) -> (Op, Vec<ValueId>) {
        let TensorType { dtype, shape } = self.ty(x);
        let (rank, axis) = (shape.len(), self.dice.below(shape.len().max(1)));
        let op = match self.dice.below(8) {
            _ if rank == 0 => Op::Broadcast([4usize].into()),
            0 => Op::Permute((0..rank).map(|at| (at + axis) % rank).collect()),
            1 => Op::Reshape(self.dice.pick(&[shape.iter().rev().collect(), [shape.element_count()].into()])),
            2 if rank < 4 => Op::Broadcast([&Size::from(2usize)].into_iter().chain(shape.iter()).collect()),
            3 => {
                let (len, half) = (&shape[axis], shape[axis].floor_div(&2usize.into()));
                let spans = [
                    Span::new(len - &half, &half),
                    Span { step: 2, ..Span::new(0usize, half) },
                    Span { step: -1, ..Span::new(len - 1, len) },
                ];
                Op::Slice(Window::along(&shape, axis, self.dice.pick(&spans)))
            }
            4 => return (Op::Concat { axis }, vec![x, self.partner(dtype, &shape, false)]),
            5 => {
                let (len, doubled) = (&shape[axis], shape.with(axis, &shape[axis] * 2));
                let combine = self.dice.pick(&[Combine::Add, Combine::Replace]);
                let update =
                    |start| Op::SliceUpdate { window: Window::along(&doubled, axis, Span::new(start, len)), combine };
                let (base, other) = (self.full(dtype, doubled.clone()), self.partner(dtype, &shape, false));
                let half = apply(&mut self.builder, update(len.clone()), &[base, x]);
                return (update(self.dice.pick(&[Size::ZERO, Size::ZERO, len.clone()])), vec![half, other]);
            }
            // A sum in another order has the same bits only if no addition rounds, so the terms are made whole and small.
            _ => {
                let axes: Axes = (0..rank).filter(|&at| at == axis || self.dice.below(3) == 0).collect();
                let is_filled = axes.iter().all(|at| Size::ZERO.surely_less(&shape[at]));
                let reductions = [Reduction::Sum, Reduction::Max, Reduction::Min];
                let reduction = self.dice.pick(&reductions[..if is_filled { 3 } else { 1 }]);
                let whole = if reduction == Reduction::Sum { apply(&mut self.builder, Op::Cast(I8), &[x]) } else { x };
                let terms = apply(&mut self.builder, Op::Cast(F32), &[whole]);
                return (Op::Reduce { reduction, axes, keep_dims: self.dice.below(2) == 0 }, vec![terms]);
            }
        };
        (op, vec![x])
    }

    /// Adds a node, or two equal ones, unless the operation does not suit its operands.
    fn grow(&mut self) {
        let x = self.value();
        let (op, inputs) = if self.dice.below(4) == 0 { self.structural(x) } else { self.elementwise(x) };
        let would_fail = op.can_fail_on_values(self.ty(x).dtype);
        for _ in 0..if would_fail { 0 } else { 1 + self.dice.below(8) / 7 } {
            self.values.extend(self.builder.push(NodeKind::Op(op.clone()), &inputs).unwrap_or_default());
        }
    }
}

#[test]
fn random_graphs_give_the_same_bits_optimized() {
    let symbols = ["n", "m"].map(Symbol::new);
    let sizes = [[0, 3], [1, 1], [5, 1], [3, 7], [37, 35], [4, 300]];
    let bindings = sizes.map(|sizes| symbols.clone().into_iter().zip(sizes).collect::<Bindings>());
    let ([n, m], four) = (symbols.map(Size::from), Size::from(4usize));
    let shapes: [Shape; 5] = [
        [&n, &m, &four].into(),
        [&n, &m, &four].into(),
        [&m, &Size::ONE].into(),
        [&four].into(),
        [&n, &m, &four].into(),
    ];
    let mut loops = 0;
    for seed in 0..300 {
        let mut author = Author { dice: Dice(seed), builder: GraphBuilder::default(), values: Vec::new() };
        for shape in &shapes {
            let dtype = if seed % 2 == 0 { F32 } else { author.dice.pick(DTYPES) };
            author.values.push(author.builder.input(TensorType::new(dtype, shape.clone())));
        }
        let constant = author.full(F32, [&four].into());
        author.values.insert(3, constant);
        (0..5 + seed % 60).for_each(|_| author.grow());
        let Author { mut dice, builder, values } = author;
        let outputs: Vec<_> = values
            .iter()
            .rev()
            .enumerate()
            .filter(|&(age, _)| age < 2 || dice.below(5) == 0)
            .map(|(_, &value)| value)
            .collect();
        loops += assert_unchanged(builder.finish(&outputs), &bindings, || dice.number(true)).matches("fused").count();
    }
    assert!(loops > 300, "only {loops} loops were fused, so little was tested");
}
