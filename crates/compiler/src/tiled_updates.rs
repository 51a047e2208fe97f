//! Turns zeros, and updates that tile them along one axis, into a concatenation of the updates.
//!
//! This is how the gradient arrives of a tensor that was cut into parts, such as the gates of an LSTM.

use std::collections::HashMap;

use pelton_ir::{
    BinaryOp, Combine, Graph, GraphTerm, NodeKind, Op, Result, Size, Span, TensorType, Term, ValueId, destructure,
};

use crate::{Rewriter, Uses};

pub fn concatenate_updates(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    let mut rewriter = Rewriter::new(graph);
    let mut tilings = Vec::new();
    // For the position of each update, its tiling and its place among the parts.
    let mut places = HashMap::new();
    for (position, node) in graph.nodes().iter().enumerate() {
        if let Some(tiling) = Tiling::starting_at(graph, &uses, position) {
            places.extend(tiling.updates.iter().enumerate().map(|(part, &update)| (update, (tilings.len(), part))));
            tilings.push(tiling);
        }
        let Some((tiling, part)) = places.remove(&position) else {
            rewriter.copy(node)?;
            continue;
        };
        let (tiling, mut update) = (&mut tilings[tiling], rewriter.value(node.inputs[1]));
        let dtype = rewriter.tensor(update).dtype;
        if dtype.is_float() && matches!(node.kind, NodeKind::Op(Op::SliceUpdate { combine: Combine::Add, .. })) {
            // Adding zero turns -0.0 into 0.0. It costs next to nothing once it is fused with the concatenation.
            let zero = rewriter.apply(Op::Full { value: 0.0.into(), ty: TensorType::scalar(dtype) }, &[])?;
            update = rewriter.apply(Op::Binary(BinaryOp::Add), &[update, zero])?;
        }
        tiling.parts[part] = Some(update);
        if position == tiling.last {
            let parts: Vec<_> = tiling.parts.iter().flatten().copied().collect();
            let whole = rewriter.apply(Op::Concat { axis: tiling.axis }, &parts)?;
            rewriter.replace(&node.outputs, &[whole])?;
        }
    }
    Ok(rewriter.finish())
}

struct Tiling {
    axis: usize,
    /// The positions of the nodes, in their order along the axis.
    updates: Vec<usize>,
    last: usize,
    parts: Vec<Option<ValueId>>,
}

impl Tiling {
    /// Follows a chain of updates, of which nothing else reads the intermediate results, until they fill the tensor.
    fn starting_at(graph: &Graph, uses: &Uses, first: usize) -> Option<Self> {
        let result = |position: usize| Some(graph.term(*graph.nodes()[position].outputs.first()?));
        let (base, axis, _) = update_along_one_axis(result(first)?)?;
        let Op::Full { value, ty } = base.op()? else { return None };
        // The tensor must start as zeros, and for floats as positive ones.
        value.whole_and_real().ok().filter(|(_, real)| real.to_bits() == 0)?;
        let (mut by_start, mut filled, mut last) = (HashMap::new(), Size::ZERO, first);
        loop {
            let (_, _, span) = update_along_one_axis(result(last)?).filter(|&(_, along, _)| along == axis)?;
            by_start.insert(&span.start, (last, &span.len));
            filled = filled + &span.len;
            if filled == ty.shape[axis] {
                break;
            }
            let so_far = graph.nodes()[last].outputs[0];
            last = uses.sole_reader(so_far).filter(|&next| graph.nodes()[next].inputs[0] == so_far)?;
        }
        let (mut updates, mut end) = (Vec::new(), Size::ZERO);
        while let Some((update, len)) = by_start.remove(&end) {
            updates.push(update);
            end = end + len;
        }
        let tiles = end == filled && by_start.is_empty();
        tiles.then(|| Self { axis, parts: vec![None; updates.len()], updates, last })
    }
}

/// Matches an update that is whole along all axes but one, is not empty, and needs no broadcasting. Gives the tensor
/// that is updated, that axis, and the span along it.
fn update_along_one_axis(term: GraphTerm<'_>) -> Option<(GraphTerm<'_>, usize, &Span)> {
    destructure!(term => SliceUpdate { window, .. }[whole, update]);
    let spans = window.iter().zip(whole.shape().iter()).enumerate();
    let mut partial = spans.filter(|(_, (span, len))| **span != Span::new(Size::ZERO, *len));
    let (axis, (span, _)) = partial.next()?;
    let suits =
        partial.next().is_none() && span.step == 1 && span.len != Size::ZERO && window.shape() == *update.shape();
    suits.then_some((whole, axis, span))
}
