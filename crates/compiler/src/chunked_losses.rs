//! Computes a head, its cross-entropy and their gradients for some rows at a time, so that the logits of all the rows
//! never exist at once. Over a vocabulary they would be the largest tensors of a training step.

use std::collections::BTreeSet;

use pelton_ir::{
    Axes, Combine, Composite, DType, Graph, GraphTerm, Node, NodeKind, Op, Outputs, Reduction, Result, Shape, Size,
    Span, TensorType, Term, ValueId, Window, destructure, lookup,
};
use smallvec::smallvec;

use crate::linear_layers::is_layer;
use crate::{Rewriter, Uses, remove_dead_code};

/// A chunk has at least so many logits and so many rows, since each one reads all the weights of the head.
const FEWEST_LOGITS: i64 = 1 << 23;
const FEWEST_ROWS: i64 = 256;
/// The graph grows with the chunks. Rows that are not known yet get few, since the later ones may all be empty.
const MOST_CHUNKS: i64 = 64;
const DYNAMIC_CHUNKS: i64 = 8;
/// Fewer classes than these are not taken for a vocabulary while the rows are unknown.
const FEWEST_WORDS: i64 = 8192;

pub fn chunk_losses(graph: &Graph) -> Result<Graph> {
    let (nodes, uses) = (graph.nodes(), Uses::of(graph));
    let (mut rewriter, mut is_done) = (Rewriter::new(graph), vec![false; nodes.len()]);
    for position in 0..nodes.len() {
        let loss = Loss::at(graph, &uses, position).filter(|_| !is_done[position]);
        for &at in loss.as_ref().map_or(&BTreeSet::from([position]), |loss| &loss.hoisted) {
            if !std::mem::replace(&mut is_done[at], true) {
                rewriter.copy(&nodes[at])?;
            }
        }
        if let Some(loss) = loss {
            loss.emit(&mut rewriter)?;
            is_done[position] = true;
            loss.gradients.iter().filter_map(|it| graph.producer(it.result.value)).for_each(|at| is_done[at] = true);
        }
    }
    remove_dead_code(&rewriter.finish())
}

/// A cross-entropy of a head's logits, which nothing but the loss and its gradient reads.
struct Loss<'a> {
    node: &'a Node,
    head: &'a Node,
    /// The node that gives the logits' gradient, and what is computed from that.
    backward: Option<&'a Node>,
    gradients: Vec<Gradient<'a>>,
    /// The later nodes that the gradients need, which move ahead of the loss.
    hoisted: BTreeSet<usize>,
    chunks: Vec<Span>,
}

struct Gradient<'a> {
    result: GraphTerm<'a>,
    /// The steps from the logits' gradient to the operand of the result. See [`arranged`].
    steps: Vec<GraphTerm<'a>>,
    of: Of<'a>,
}

enum Of<'a> {
    Input,
    /// The gradient of the logits is on the left of the product, transposed, or on its right.
    Weight {
        other: GraphTerm<'a>,
        is_left: bool,
    },
    Bias,
}

impl<'a> Loss<'a> {
    fn at(graph: &'a Graph, uses: &Uses, position: usize) -> Option<Self> {
        let (nodes, node) = (graph.nodes(), &graph.nodes()[position]);
        let NodeKind::Op(Op::Composite(Composite::CrossEntropy { .. })) = node.kind else { return None };
        let logits = graph.term(node.inputs[0]);
        let backward = match uses.readers(logits.value) {
            _ if uses.is_output(logits.value) || logits.ty().dtype != DType::F32 => return None,
            [_] => None,
            &[_, later] if is_gradient_of(&nodes[later], node) => Some(&nodes[later]),
            _ => return None,
        };
        let mut head = logits;
        while let Some((source, None)) = arranged(head) {
            head = uses.private(source)?;
        }
        let (mut gradients, mut needed) = (Vec::new(), Vec::new());
        if let Some(backward) = backward {
            find_gradients(graph, uses, graph.term(backward.outputs[0]), &[], &mut gradients)?;
            needed.push(backward.inputs[0]);
        }
        let mut last = position;
        for gradient in &gradients {
            last = last.max(graph.producer(gradient.result.value)?);
            match gradient.of {
                Of::Weight { other, .. } => needed.push(other.value),
                Of::Input | Of::Bias => needed.extend(&gradient.result.node()?.inputs[1..]),
            }
        }
        // Nothing moves past a node that gives a size, which it might need.
        if !is_layer(head) || nodes[position..last].iter().any(|node| matches!(node.kind, NodeKind::Measure(_))) {
            return None;
        }
        let (head, hoisted) = (head.node()?, hoisted(graph, position, needed)?);
        let is_trained = gradients.iter().any(|gradient| matches!(gradient.of, Of::Weight { .. }));
        let trained_width = if is_trained { Some(width(graph.term(head.inputs[0]).shape()).constant()?) } else { None };
        Some(Self { node, head, backward, gradients, hoisted, chunks: chunks(logits.shape(), trained_width)? })
    }

    fn emit(&self, rewriter: &mut Rewriter<'_>) -> Result<()> {
        let [x, targets] = [self.head.inputs[0], self.node.inputs[1]].map(|old| rewriter.value(old));
        let rows = rewriter.tensor(targets).shape[0].clone();
        let x = reshaped(rewriter, x, &[rows.clone(), rows].into_iter().collect())?;
        let (mut losses, mut parts) = ([Vec::new(), Vec::new()], vec![Vec::new(); self.gradients.len()]);
        for chunk in &self.chunks {
            let (own, targets) = (rows_of(rewriter, x, chunk)?, rows_of(rewriter, targets, chunk)?);
            let logits = again(rewriter, self.head, &[own])?[0];
            let results = again(rewriter, self.node, &[logits, targets])?;
            losses.iter_mut().zip(&results).for_each(|(all, &own)| all.push(own));
            let Some(backward) = self.backward else { continue };
            let factors = rows_of(rewriter, rewriter.value(backward.inputs[0]), chunk)?;
            let errors = again(rewriter, backward, &[factors, logits, targets, results[1]])?[0];
            for (gradient, parts) in self.gradients.iter().zip(&mut parts) {
                gradient.add_part(rewriter, errors, chunk, parts)?;
            }
        }
        for (&old, parts) in self.node.outputs.iter().zip(losses) {
            let whole = rewriter.apply(Op::Concat { axis: 0 }, &parts)?;
            rewriter.replace(&[old], &[whole])?;
        }
        self.gradients.iter().zip(parts).try_for_each(|(gradient, parts)| gradient.finish(rewriter, &parts))
    }
}

impl Gradient<'_> {
    fn add_part(&self, to: &mut Rewriter<'_>, errors: ValueId, chunk: &Span, parts: &mut Vec<ValueId>) -> Result<()> {
        let transposed = |to: &mut Rewriter<'_>, x| to.apply(Op::Permute(smallvec![1, 0]), &[x]);
        let part = match self.of {
            Of::Input => {
                parts.push(again(to, self.result.node().expect("a product has a node"), &[errors])?[0]);
                return Ok(());
            }
            Of::Bias => {
                to.apply(Op::Reduce { reduction: Reduction::Sum, axes: Axes::one(0), keep_dims: false }, &[errors])?
            }
            Of::Weight { other, is_left } => {
                let mut x = to.value(other.value);
                x = if is_left { x } else { transposed(to, x)? };
                for (source, window) in self.steps.iter().rev().filter_map(|&step| arranged(step)) {
                    x = match window {
                        Some(window) => to.apply(Op::Slice(as_wide(window, &to.tensor(x).shape)), &[x])?,
                        None => reshaped(to, x, source.shape())?,
                    };
                }
                let x = rows_of(to, x, chunk)?;
                let [left, right] = if is_left { [errors, x] } else { [x, errors] };
                let left = transposed(to, left)?;
                to.apply(Op::MatMul, &[left, right])?
            }
        };
        // Additions would be fused into one loop at the end, which keeps all the parts alive.
        let shape = &to.tensor(part).shape;
        let add = Op::SliceUpdate {
            window: Window::along(shape, 0, Span::new(Size::ZERO, &shape[0])),
            combine: Combine::Add,
        };
        let sum = parts.pop().map_or(Ok(part), |sum| to.apply(add, &[sum, part]))?;
        parts.push(sum);
        Ok(())
    }

    fn finish(&self, to: &mut Rewriter<'_>, parts: &[ValueId]) -> Result<()> {
        let mut whole = parts[0];
        if let Of::Input = self.of {
            whole = to.apply(Op::Concat { axis: 0 }, parts)?;
            for &step in &self.steps {
                let (narrow, padding) = (to.tensor(whole).shape.clone(), arranged(step).and_then(|(_, window)| window));
                let Some(window) = padding else {
                    whole = reshaped(to, whole, step.shape())?;
                    continue;
                };
                let ty = TensorType::new(DType::F32, step.shape().with(narrow.len() - 1, width(&narrow).clone()));
                let zeros = to.apply(Op::Full { value: 0.0.into(), ty }, &[])?;
                let update = Op::SliceUpdate { window: as_wide(window, &narrow), combine: Combine::Replace };
                whole = to.apply(update, &[zeros, whole])?;
            }
        }
        let whole = to.apply(Op::Reshape(self.result.shape().clone()), &[whole])?;
        to.replace(&[self.result.value], &[whole])
    }
}

fn is_gradient_of(backward: &Node, loss: &Node) -> bool {
    matches!(backward.kind, NodeKind::Op(Op::Composite(Composite::CrossEntropyGrad { .. })))
        && backward.inputs[1..] == [loss.inputs[0], loss.inputs[1], loss.outputs[1]]
}

/// Matches a step that only arranges the rows of another term, or puts them into a window of zeros, as the gradient of
/// `logits[:, :-1]` does. It gives that term, and the window.
fn arranged(term: GraphTerm<'_>) -> Option<(GraphTerm<'_>, Option<&Window>)> {
    let (op, operands) = term.origin()?;
    let (source, window) = lookup!((op, &operands[..]), {
        (Op::Reshape(_) | Op::Copy, &[source]) => (source, None),
        (Op::SliceUpdate { window, combine: Combine::Add }, &[zeros, source]) => {
            let Op::Full { value, .. } = zeros.op()? else { return None };
            let is_padding = value.whole_and_real().ok()?.1 == 0.0 && window.shape() == *source.shape();
            (is_padding && *window == as_wide(window, source.shape())).then_some((source, Some(window)))?
        }
    })?;
    (term.shape().last()? == source.shape().last()?).then_some((source, window))
}

/// Lists all that is computed from a gradient of logits, unless something is no gradient of a linear layer.
fn find_gradients<'a>(
    graph: &'a Graph,
    uses: &Uses,
    errors: GraphTerm<'a>,
    steps: &[GraphTerm<'a>],
    found: &mut Vec<Gradient<'a>>,
) -> Option<()> {
    let result_of = |position: usize| Some(graph.term(*graph.nodes()[position].outputs.first()?));
    for &reader in (!uses.is_output(errors.value)).then(|| uses.readers(errors.value))? {
        let mut result = result_of(reader)?;
        if arranged(result).is_some() {
            find_gradients(graph, uses, result, &[steps, &[result]].concat(), found)?;
            continue;
        }
        let ((op, operands), rank) = (result.origin()?, errors.ty().rank());
        let of = lookup!((op, &operands[..]), {
            (Op::Reduce { reduction: Reduction::Sum, axes, .. }, _) if *axes == Axes::all(rank - 1) => Of::Bias,
            (Op::Permute(order), _) if order[..] == [1, 0] => {
                let turned = result;
                result = result_of(uses.sole_reader(turned.value)?)?;
                destructure!(result => MatMul[{turned}, other]);
                (other.ty().rank() == 2).then_some(Of::Weight { other, is_left: true })?
            }
            (Op::MatMul, &[other, right]) if right.value == errors.value && result.ty().rank() == 2 && rank == 2 => {
                Of::Weight { other, is_left: false }
            }
            (Op::MatMul | Op::Composite(Composite::Linear), [x, _])
            | (Op::Composite(Composite::QuantizedLinear { transposed: true, .. }), [x, ..])
                if x.value == errors.value && is_layer(result) => Of::Input,
        })?;
        found.push(Gradient { result, steps: steps.to_vec(), of });
    }
    Some(())
}

/// The nodes after the loss that the values come from, if these are all operations, and none needs the loss itself.
fn hoisted(graph: &Graph, loss: usize, mut needed: Vec<ValueId>) -> Option<BTreeSet<usize>> {
    let mut found = BTreeSet::new();
    while let Some(value) = needed.pop() {
        let Some(at) = graph.producer(value).filter(|&at| at >= loss && found.insert(at)) else { continue };
        let node = &graph.nodes()[at];
        (at > loss && matches!(node.kind, NodeKind::Op(_))).then(|| needed.extend(&node.inputs))?;
    }
    Some(found)
}

/// The rows of each chunk, if there are several. For a head that trains, each also gives a gradient as large as the
/// weight. So it has at least as many rows as the head has inputs, and none may be empty.
fn chunks(logits: &Shape, trained_width: Option<i64>) -> Option<Vec<Span>> {
    let (rows, classes) = (&logits[0], logits[1].constant()?.max(1));
    let fewest = (FEWEST_LOGITS / classes).max(FEWEST_ROWS).max(trained_width.unwrap_or(0));
    let count = match rows.constant() {
        Some(rows) => (rows / fewest).min(MOST_CHUNKS),
        None => (trained_width.is_none() && classes >= FEWEST_WORDS).then_some(DYNAMIC_CHUNKS)?,
    };
    let len = (count > 1).then(|| (rows + (count - 1)).floor_div(&count.into()).maximum(&fewest.into()))?;
    let start = |chunk: i64| if chunk == count { rows.clone() } else { rows.minimum(&(&len * chunk)) };
    Some((0..count).map(|chunk| Span::new(start(chunk), start(chunk + 1) - start(chunk))).collect())
}

fn width(shape: &Shape) -> &Size {
    &shape[shape.len() - 1]
}

/// The same rows, with the whole last axis of this shape.
fn as_wide(window: &Window, shape: &Shape) -> Window {
    let mut window = window.clone();
    window[shape.len() - 1] = Span::new(Size::ZERO, width(shape));
    window
}

/// Arranges the rows of `x` like those of a shape whose rows have another length.
fn reshaped(rewriter: &mut Rewriter<'_>, x: ValueId, like: &Shape) -> Result<ValueId> {
    rewriter.apply(Op::Reshape(like.with(like.len() - 1, width(&rewriter.tensor(x).shape).clone())), &[x])
}

fn rows_of(rewriter: &mut Rewriter<'_>, x: ValueId, chunk: &Span) -> Result<ValueId> {
    rewriter.apply(Op::Slice(Window::along(&rewriter.tensor(x).shape, 0, chunk.clone())), &[x])
}

/// Repeats an old node with other first operands.
fn again(rewriter: &mut Rewriter<'_>, old: &Node, first: &[ValueId]) -> Result<Outputs<ValueId>> {
    let results = rewriter.push(old.kind.clone(), &[first, &rewriter.values(&old.inputs[first.len()..])].concat())?;
    rewriter.credit(old);
    Ok(results)
}
