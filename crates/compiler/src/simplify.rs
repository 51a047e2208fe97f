//! Algebraic clean-up. Each rule keeps every bit of the result, NaN and the sign of zero included, and applies only
//! where it skips no check of symbolic sizes.

use pelton_ir::{
    BinaryOp, DType, Few, Graph, GraphTerm, Kind, NodeKind, Op, Result, Shape, Size, Span, TensorType, Term, UnaryOp,
    ValueId, Window, lookup,
};

use crate::{Rewriter, Uses, rewrite};

/// The rules look at the new graph, so that each sees what the earlier ones have made of its operands.
pub fn simplify(graph: &Graph) -> Result<Graph> {
    let (uses, escapes) = (Uses::of(graph), escaping_values(graph));
    rewrite(graph, |rewriter, term| {
        let Some((op, operands)) = term.origin().filter(|(_, operands)| !operands.is_empty()) else { return Ok(None) };
        let (mut op, escapes) = (op.clone(), escapes[term.value.index()]);
        let mut inputs: Few<_> = operands.iter().map(|operand| rewriter.value(operand.value)).collect();
        if let Some((chained, source)) = chain(&op, rewriter.term(inputs[0]), uses.count(operands[0].value) > 1)
            && !(escapes && chained == Op::Cast(source.ty().dtype))
        {
            (op, inputs[0]) = (chained, source.value);
        }
        if matches!(op, Op::Binary(_) | Op::Compare(_) | Op::Select) {
            drop_broadcasts(rewriter, &mut inputs, term.shape())?;
        }
        let same = unchanged_operand(&op, &inputs.iter().map(|&input| rewriter.term(input)).collect::<Few<_>>());
        // What leaves the graph must not come to share memory with an input, which another library may own.
        if let Some(same) = same.filter(|same| same.ty() == term.ty() && (op.is_view() || !escapes)) {
            return Ok(Some(same.value));
        }
        rewriter.apply(op, &inputs).map(Some)
    })
}

/// For each value, whether its memory may be seen outside the graph.
fn escaping_values(graph: &Graph) -> Vec<bool> {
    let mut escapes = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|output| escapes[output.index()] = true);
    for node in graph.nodes().iter().rev() {
        let passed_on = match &node.kind {
            NodeKind::Op(op) if (op.is_view() || matches!(op, Op::Require(_))) && escapes[node.outputs[0].index()] => 1,
            NodeKind::Op(_) => 0,
            _ => node.inputs.len(),
        };
        node.inputs[..passed_on].iter().for_each(|input| escapes[input.index()] = true);
    }
    escapes
}

/// One operation, and its operand, that does the work of `op` and of the operation that makes `x`.
fn chain<'a>(op: &Op, x: GraphTerm<'a>, is_shared: bool) -> Option<(Op, GraphTerm<'a>)> {
    let (inner, source) = x.source()?;
    let (from, between) = (source.ty(), x.ty());
    let chained = lookup!((inner, op), {
        // A reshape may have to copy, which its readers should not each do again.
        (Op::Reshape(_), Op::Reshape(shape)) if !is_shared || *shape == from.shape => {
            (from.shape.element_count() == between.shape.element_count()).then(|| op.clone())?
        }
        (Op::Permute(first), Op::Permute(second)) => Op::Permute(second.iter().map(|&axis| first[axis]).collect()),
        (Op::Broadcast(first), Op::Broadcast(second)) => {
            (surely_broadcasts(&from.shape, first) && surely_broadcasts(first, second)).then(|| op.clone())?
        }
        (Op::Slice(first), Op::Slice(second)) => Op::Slice(within(&from.shape, first, second)?),
        (Op::Cast(_), &Op::Cast(to)) => {
            // Whether a cast wraps or saturates depends on the kind it starts from, and half precision may round twice.
            let is_alike = to == from.dtype || (from.dtype.kind() == between.dtype.kind() && !to.is_half());
            (is_alike && holds_all_of(between.dtype, from.dtype)).then(|| op.clone())?
        }
    })?;
    Some((chained, source))
}

/// The part of `shape` that the second window selects from the first.
fn within(shape: &Shape, first: &Window, second: &Window) -> Option<Window> {
    let is_whole = |span: &Span, len: &Size| *span == Span::new(Size::ZERO, len);
    let mut window = first.clone();
    for ((span, inner), size) in window.iter_mut().zip(second.iter()).zip(shape.iter()) {
        if is_whole(span, size) {
            *span = inner.clone();
        } else if !is_whole(inner, &span.len) {
            let is_checked = [size, &span.start, &span.len, &inner.start, &inner.len].map(Size::constant);
            if is_checked.contains(&None) || inner.len == Size::ZERO {
                return None;
            }
            let start = &span.start + &inner.start * span.step;
            *span = Span { start, step: span.step.checked_mul(inner.step)?, len: inner.len.clone() };
        }
    }
    Some(window)
}

fn holds_all_of(wide: DType, narrow: DType) -> bool {
    match (narrow.kind(), wide.kind()) {
        (Kind::Bool, _) => true,
        (Kind::Integer, Kind::Integer) => narrow.promote(wide).is_ok_and(|common| common == wide),
        (Kind::Integer | Kind::Float, Kind::Float) => narrow == wide || narrow.bytes() < wide.bytes(),
        _ => false,
    }
}

fn surely_broadcasts(from: &Shape, to: &Shape) -> bool {
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(|(from, to)| from == to || *from == Size::ONE)
}

/// Gives an operation that broadcasts its operands what they were broadcast from, if the result keeps its shape.
fn drop_broadcasts(rewriter: &mut Rewriter<'_>, inputs: &mut [ValueId], result: &Shape) -> Result<()> {
    for at in 0..inputs.len() {
        let operand = rewriter.tensor(inputs[at]);
        let suffices = |shape: &Shape| {
            let others =
                (0..inputs.len()).filter(|&other| other != at).map(|other| &rewriter.tensor(inputs[other]).shape);
            let mut shapes = others.chain([shape]);
            surely_broadcasts(shape, &operand.shape)
                && surely_broadcasts(&operand.shape, result)
                && shapes.clone().all(|shape| surely_broadcasts(shape, result))
                && shapes.try_fold(Shape::default(), |all, shape| all.broadcast(shape)).is_ok_and(|all| all == *result)
        };
        let term = rewriter.term(inputs[at]);
        if let Some((Op::Broadcast(_), source)) = term.source()
            && suffices(source.shape())
        {
            inputs[at] = source.value;
        } else if let Some(Op::Full { value, ty }) = term.op()
            && ty.rank() > 0
            && suffices(&Shape::default())
        {
            inputs[at] = rewriter.apply(Op::Full { value: value.clone(), ty: TensorType::scalar(ty.dtype) }, &[])?;
        }
    }
    Ok(())
}

/// The term whose elements the operation would only give back. Its type may still differ from the result's.
fn unchanged_operand<'a>(op: &Op, operands: &[GraphTerm<'a>]) -> Option<GraphTerm<'a>> {
    lookup!((op, operands), {
        (Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Concat { .. }, &[x]) => x,
        (Op::Permute(order), &[x]) if order.is_sorted() => x,
        (Op::Slice(window), &[x]) if window.covers(x.shape()) => x,
        (&Op::Unary(op @ (UnaryOp::Neg | UnaryOp::Not)), &[x]) => x.unary(op)?,
        (&Op::Binary(op), &[x, other]) if is_neutral(op, other) => x,
        (&Op::Binary(op @ (BinaryOp::Add | BinaryOp::Mul)), &[other, x]) if is_neutral(op, other) => x,
    })
}

/// Whether `x op term` is `x` for every `x`. Among floats, adding 0.0 is not neutral, since `-0.0 + 0.0` is 0.0.
fn is_neutral(op: BinaryOp, term: GraphTerm<'_>) -> bool {
    let Some(Op::Full { value, ty: TensorType { dtype, .. } }) = term.op().filter(|_| term.shape().is_empty()) else {
        return false;
    };
    let Ok((_, value)) = value.whole_and_real() else { return false };
    match op {
        BinaryOp::Mul | BinaryOp::Div => value == 1.0,
        BinaryOp::Add => value == 0.0 && (!dtype.is_float() || value.is_sign_negative()),
        BinaryOp::Sub => value == 0.0 && (!dtype.is_float() || value.is_sign_positive()),
        _ => false,
    }
}
