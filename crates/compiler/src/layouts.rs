//! Changes a value's layout in memory once, where several of its readers would each copy it.
//!
//! A value's type does not say its layout, and inputs may come in any. So this pass only predicts layouts, and the
//! [`Op::Relayout`] that it adds copies nothing if the value turns out to be laid out that way already.

use pelton_ir::{Composite, Graph, Layout, Node, NodeKind, Norm, Op, Result, Term, ValueId, lookup};

use crate::{Rewriter, Uses};

pub fn choose_layouts(graph: &Graph) -> Result<Graph> {
    let (uses, mut rewriter) = (Uses::of(graph), Rewriter::new(graph));
    // What each old value's layout will be, as far as is known. A wrong guess costs only time.
    let mut layouts = vec![None; graph.value_count()];
    let mut is_weighed = vec![false; graph.value_count()];
    let mut arranged: Vec<Option<ValueId>> = vec![None; graph.value_count()];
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
            // An elementwise reader gains too. Otherwise a residual that is added to a convolution's result would lead
            // the next layer back to the residual's layout.
            let gains = |reader: &Node| {
                needed(graph, reader, input) == Some(layout) || (layout == Layout::ChannelsLast && keeps_layout(reader))
            };
            if uses.readers(input).iter().any(|&reader| reader > position && gains(&graph.nodes()[reader])) {
                arranged[input.index()] = Some(rewriter.apply(Op::Relayout(layout), &[rewriter.value(input)])?);
                layouts[input.index()] = Some(layout);
            }
        }
        let inputs: Vec<_> =
            node.inputs.iter().map(|&old| arranged[old.index()].unwrap_or(rewriter.value(old))).collect();
        let outputs = rewriter.push(node.kind.clone(), &inputs)?;
        rewriter.replace(&node.outputs, &outputs)?;
        let result = graph.term(node.outputs[0]);
        layouts[result.value.index()] = written(op).or_else(|| {
            let leader = node.inputs.iter().find(|&&input| graph.term(input).shape() == result.shape());
            layouts[leader.filter(|_| keeps_layout(node))?.index()]
        });
    }
    Ok(rewriter.finish())
}

/// The layout that a node copies an operand to, unless the operand has it already.
fn needed(graph: &Graph, node: &Node, operand: ValueId) -> Option<Layout> {
    let NodeKind::Op(op) = &node.kind else { return None };
    let (is_first, given) = (node.inputs[0] == operand, graph.term(operand).shape());
    lookup!(op, {
        _ if is_first && op.as_convolution().is_some() => Layout::ChannelsLast,
        Op::ConvWeightGrad { .. } => Layout::ChannelsLast,
        Op::Composite(Composite::Linear) if is_first && given.len() > 2 => Layout::Rows,
        Op::Reshape(new) if given.len() > 2 && *new == given.merged(0..given.len() - 1) => Layout::Rows,
    })
}

/// The layout of an operation's first result, if that does not depend on the operands.
fn written(op: &Op) -> Option<Layout> {
    lookup!(op, {
        _ if op.as_convolution().is_some() => Layout::ChannelsLast,
        Op::MaxPool(_) => Layout::ChannelsLast,
        Op::MatMul | Op::IntegerMatMul | Op::Composite(Composite::Linear) => Layout::Rows,
        Op::Composite(Composite::Norm { norm: Norm::Layer | Norm::Rms, .. }) => Layout::Rows,
        Op::Relayout(layout) => *layout,
    })
}

/// Whether the node's result is laid out like its first operand of full size.
fn keeps_layout(node: &Node) -> bool {
    let NodeKind::Op(op) = &node.kind else { return false };
    let is_batch_norm = matches!(
        op,
        Op::Composite(Composite::Norm { norm: Norm::Batch, .. } | Composite::NormGrad { norm: Norm::Batch, .. })
    );
    is_batch_norm || *op == Composite::LookUp.into() || op.is_elementwise()
}
