//! Changes a value's layout once, where several of its readers would each copy it.
//!
//! Layouts are not part of a graph, and its inputs may come in any. So the change is written as a reshape, which copies
//! only if the value is not laid out that way already. No clean-up may follow, since it would cancel those reshapes.

use pelton_ir::{Composite, Graph, Node, NodeKind, Norm, Op, Result, Shape, ValueId};

use crate::{Rewriter, Uses};

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Dense as `(batch, space..., channels)`, which is how convolutions read and write.
    ChannelsLast,
    /// All axes but the last count as one, which is how a linear layer and its weight's gradient read.
    Rows,
}

pub fn choose_layouts(graph: &Graph) -> Result<Graph> {
    let (uses, mut rewriter) = (Uses::of(graph), Rewriter::new(graph));
    // What each old value's layout will be, as far as is known. A wrong guess costs only time.
    let mut layouts = vec![None; graph.value_count()];
    let mut arranged: Vec<Option<ValueId>> = vec![None; graph.value_count()];
    let mut is_weighed = vec![false; graph.value_count()];
    for (position, node) in graph.nodes().iter().enumerate() {
        let NodeKind::Op(op) = &node.kind else {
            rewriter.copy(node)?;
            continue;
        };
        for &input in &node.inputs {
            let Some(layout) = needed(graph, node, input) else { continue };
            if std::mem::replace(&mut is_weighed[input.index()], true) || layouts[input.index()] == Some(layout) {
                continue;
            }
            // A residual that is added to a convolution's result must not lead the next layer back to its own layout.
            let gains = |reader: &Node| {
                needed(graph, reader, input) == Some(layout) || (layout == Layout::ChannelsLast && keeps_layout(reader))
            };
            if uses.readers(input).iter().any(|&reader| reader > position && gains(&graph.nodes()[reader])) {
                arranged[input.index()] = Some(arrange(rewriter.value(input), layout, &mut rewriter)?);
                layouts[input.index()] = Some(layout);
            }
        }
        let inputs: Vec<_> =
            node.inputs.iter().map(|&old| arranged[old.index()].unwrap_or(rewriter.value(old))).collect();
        let outputs = rewriter.push(node.kind.clone(), &inputs)?;
        rewriter.replace(&node.outputs, &outputs)?;
        let result = node.outputs[0];
        layouts[result.index()] = match op {
            Op::Conv(_) | Op::ConvTranspose { .. } | Op::MaxPool(_) => Some(Layout::ChannelsLast),
            Op::MatMul
            | Op::IntegerMatMul
            | Op::Composite(Composite::Linear | Composite::Norm { norm: Norm::Layer | Norm::Rms, .. }) => {
                Some(Layout::Rows)
            }
            _ if keeps_layout(node) => {
                let leader = node.inputs.iter().find(|&&input| shape(graph, input) == shape(graph, result));
                leader.and_then(|leader| layouts[leader.index()])
            }
            _ => None,
        };
    }
    Ok(rewriter.finish())
}

fn shape(graph: &Graph, value: ValueId) -> &Shape {
    &graph.type_of(value).tensor().expect("operations take and give tensors").shape
}

/// The layout that a node copies an operand to, unless it has that already.
fn needed(graph: &Graph, node: &Node, operand: ValueId) -> Option<Layout> {
    let NodeKind::Op(op) = &node.kind else { return None };
    let (is_first, given) = (node.inputs[0] == operand, shape(graph, operand));
    match op {
        Op::Conv(_) | Op::ConvTranspose { .. } if is_first => Some(Layout::ChannelsLast),
        Op::ConvWeightGrad { .. } => Some(Layout::ChannelsLast),
        Op::Composite(Composite::Linear) if is_first && given.len() > 2 => Some(Layout::Rows),
        Op::Reshape(new) if given.len() > 2 && *new == as_rows(given) => Some(Layout::Rows),
        _ => None,
    }
}

/// Whether its result is laid out like its first operand of full size.
fn keeps_layout(node: &Node) -> bool {
    let NodeKind::Op(op) = &node.kind else { return false };
    let is_batch_norm = matches!(
        op,
        Op::Composite(Composite::Norm { norm: Norm::Batch, .. } | Composite::NormGrad { norm: Norm::Batch, .. })
    );
    is_batch_norm || op.is_elementwise()
}

fn as_rows(shape: &Shape) -> Shape {
    let last = shape.len() - 1;
    [Shape::product(&shape[..last]), shape[last].clone()].iter().collect()
}

fn arrange(value: ValueId, layout: Layout, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
    let shape = rewriter.tensor(value).shape.clone();
    let rank = shape.len();
    let steps = match layout {
        Layout::Rows => vec![Op::Reshape(as_rows(&shape)), Op::Reshape(shape)],
        Layout::ChannelsLast => {
            let order = || [0].into_iter().chain(2..rank).chain([1]);
            vec![
                Op::Permute(order().collect()),
                Op::Reshape([shape.element_count()].iter().collect()),
                Op::Reshape(order().map(|axis| &shape[axis]).collect()),
                Op::Permute([0, rank - 1].into_iter().chain(1..rank - 1).collect()),
            ]
        }
    };
    steps.into_iter().try_fold(value, |value, op| rewriter.apply(op, &[value]))
}
