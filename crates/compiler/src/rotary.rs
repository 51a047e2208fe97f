//! Finds rotary embedding in the form that transformers writes out: `x * cos + concat(-second, first) * sin`.

use pelton_ir::BinaryOp::{Add, Mul};
use pelton_ir::UnaryOp::Neg;
use pelton_ir::{Composite, DType, Graph, GraphTerm, Op, REACH, Result, Size, Span, Term, Window, destructure, lookup};

use crate::rewrite;

pub(crate) fn form_rotary(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, term| {
        let Some((x, pairs, tables)) = term.either_order(Add, rotation) else { return Ok(None) };
        let mut operands = vec![rewriter.value(x.value)];
        for table in tables {
            let shape = table.shape().spliced(1..2, &[]);
            let half = Op::Slice(Window::along(&shape, 2, Span::new(Size::ZERO, &pairs)));
            let table = rewriter.apply(Op::Reshape(shape), &[rewriter.value(table.value)])?;
            operands.push(rewriter.apply(half, &[table])?);
        }
        rewriter.apply(Op::Composite(Composite::Rotary { interleaved: false }), &operands).map(Some)
    })
}

/// Gives `x`, its number of pairs, and the cosines and sines. Half precision is left alone, since it rounds each product.
fn rotation<'a>(kept: GraphTerm<'a>, turned: GraphTerm<'a>) -> Option<(GraphTerm<'a>, Size, [GraphTerm<'a>; 2])> {
    let ((x, pairs), sin) = turned.either_order(Mul, |swapped, sin| Some((swapped_halves(swapped)?, sin)))?;
    let cos = kept.either_order(Mul, |own, cos| own.is(x).then_some(cos))?;
    let (shape, table) = (x.shape(), cos.shape());
    let fits = |axis: usize| table[axis] == Size::ONE || table[axis] == shape[axis];
    let suits = table.len() == 4 && table == sin.shape() && table[1] == Size::ONE && fits(0) && fits(2);
    let repeats = [cos, sin].iter().all(|&it| has_equal_halves(it, REACH));
    (x.ty().dtype == DType::F32 && suits && table[3] == shape[3] && repeats).then_some((x, pairs, [cos, sin]))
}

fn swapped_halves(term: GraphTerm<'_>) -> Option<(GraphTerm<'_>, Size)> {
    destructure!(term => Concat { axis: 3 }[Unary(Neg)[Slice(second)[x]], Slice(first)[{x}]]);
    let (shape, pairs) = (x.shape(), &first[3].len);
    let half = |start: &Size| Window::along(shape, 3, Span::new(start, pairs));
    let halves = shape.len() == 4 && shape[3] == pairs * 2 && *first == half(&Size::ZERO) && *second == half(pairs);
    halves.then(|| (x, pairs.clone()))
}

/// Whether the second half of each row is sure to repeat the first, so that the two features of a pair share an angle.
fn has_equal_halves(term: GraphTerm<'_>, reach: usize) -> bool {
    let Some(last) = term.last_axis().filter(|&last| term.shape()[last] != Size::ONE) else { return true };
    let Some((op, operands)) = term.origin().filter(|_| reach > 0) else { return false };
    let repeats = lookup!((op, &operands[..]), {
        (&Op::Concat { axis }, &[first, second]) => axis == last && first.is(second),
        (Op::Reshape(_), &[x]) => x.shape().last() == term.shape().last() && has_equal_halves(x, reach - 1),
        _ if op.is_elementwise() => operands.iter().all(|&x| has_equal_halves(x, reach - 1)),
    });
    repeats == Some(true)
}
