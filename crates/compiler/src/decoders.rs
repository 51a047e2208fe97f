//! Rewrites what a written-out decoder does for each token, where that would copy its cache or compute unwanted logits.

use pelton_ir::{
    Combine, Composite, Graph, GraphTerm, NodeKind, Op, Result, Size, Span, Term, Window, destructure, sharers,
};

use crate::linear_layers::is_layer;
use crate::rotary::form_rotary;
use crate::{Rewriter, Uses, remove_dead_code, rewrite};

pub fn streamline_decoders(graph: &Graph) -> Result<Graph> {
    remove_dead_code(&slice_before_products(&append_in_place(&share_heads(&form_rotary(graph)?)?)?)?)
}

/// Lets attention read keys and values as they are, where they were repeated for the heads that share them.
fn share_heads(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    for node in graph.nodes() {
        let operand = |at: usize| graph.term(node.inputs[at]);
        if let NodeKind::Op(Op::Composite(Composite::Attention { .. })) = node.kind
            && node.inputs.iter().all(|&input| graph.term(input).ty().dtype != pelton_ir::DType::U64)
            && let Some((key, value)) = unrepeated(operand(1)).zip(unrepeated(operand(2)))
            && key.shape()[1] == value.shape()[1]
            && sharers(operand(0).shape(), key.shape()).is_some()
        {
            let mut inputs = node.inputs.clone();
            inputs[1..3].copy_from_slice(&[key.value, value.value]);
            let outputs = rewriter.push(node.kind.clone(), &rewriter.values(&inputs))?;
            rewriter.replace(&node.outputs, &outputs)?;
        } else {
            rewriter.copy(node)?;
        }
    }
    Ok(rewriter.finish())
}

/// Gives `x` for a term that has each head of `x` several times in a row.
fn unrepeated(term: GraphTerm<'_>) -> Option<GraphTerm<'_>> {
    destructure!(term => Reshape(_)[Broadcast(groups)[Reshape(single)[x]]]);
    let shape = x.shape();
    let is_heads = shape.len() == 4 && *term.shape() == shape.with(1, term.shape()[1].clone());
    let adds_axis = is_heads && *single == shape.spliced(2..2, &[Size::ONE]) && groups.len() == 5;
    (adds_axis && *single == groups.with(2, Size::ONE)).then_some(x)
}

/// Turns `buffer[:m] = concat(buffer[:n], new)` into `buffer[n:m] = new`. The concatenation becomes a view of that.
fn append_in_place(graph: &Graph) -> Result<Graph> {
    let (mut appends, mut is_store) = (vec![None; graph.value_count()], vec![None; graph.value_count()]);
    for result in graph.nodes().iter().filter_map(|node| node.outputs.first()) {
        if let Some((joined, append)) = Append::of(graph.term(*result)) {
            (appends[joined.value.index()], is_store[result.index()]) = (Some(append), Some(joined.value));
        }
    }
    let mut buffers = vec![None; graph.value_count()];
    rewrite(graph, |rewriter, term| {
        let Some(Append { buffer, new, tail, whole }) = appends[term.value.index()].take() else {
            return Ok(is_store[term.value.index()].and_then(|joined| buffers[joined.index()]));
        };
        let update = Op::SliceUpdate { window: tail, combine: Combine::Replace };
        let updated = rewriter.apply(update, &rewriter.values(&[buffer.value, new.value]))?;
        buffers[term.value.index()] = Some(updated);
        rewriter.apply(Op::Slice(whole), &[updated]).map(Some)
    })
}

#[derive(Clone)]
struct Append<'a> {
    buffer: GraphTerm<'a>,
    new: GraphTerm<'a>,
    /// The windows of the buffer that the new part and the whole concatenation fill.
    tail: Window,
    whole: Window,
}

impl<'a> Append<'a> {
    /// Matches the store, and also gives its concatenation.
    fn of(term: GraphTerm<'a>) -> Option<(GraphTerm<'a>, Self)> {
        destructure!(term => SliceUpdate { window, combine: Combine::Replace }[buffer, joined @ Concat { axis }[Slice(head)[{buffer}], new]]);
        let part = |start: &Size, of: GraphTerm<'_>| {
            Window::along(buffer.shape(), *axis, Span::new(start, &of.shape()[*axis]))
        };
        let held = &head[*axis].len;
        let is_prefix = *head == Window::along(buffer.shape(), *axis, Span::new(Size::ZERO, held));
        let fits = is_prefix && *window == part(&Size::ZERO, joined) && window.shape() == *joined.shape();
        fits.then(|| (joined, Self { buffer, new, tail: part(held, new), whole: window.clone() }))
    }
}

/// Multiplies only the rows that a slice of a product keeps, as in `logits[:, -1]`.
fn slice_before_products(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    rewrite(graph, |rewriter, term| {
        let Some((Op::Slice(window), product)) = term.source() else { return Ok(None) };
        let Some((op, operands)) = uses.private(product).and_then(Term::origin) else { return Ok(None) };
        let Some(last) = product.last_axis().filter(|_| is_layer(product)) else { return Ok(None) };
        if window[last] != Span::new(Size::ZERO, &product.shape()[last]) {
            return Ok(None);
        }
        let (mut rows, mut inputs) =
            (window.clone(), operands.iter().map(|x| rewriter.value(x.value)).collect::<Vec<_>>());
        rows[last].len = operands[0].shape()[last].clone();
        inputs[0] = rewriter.apply(Op::Slice(rows), &inputs[..1])?;
        rewriter.apply(op.clone(), &inputs).map(Some)
    })
}
