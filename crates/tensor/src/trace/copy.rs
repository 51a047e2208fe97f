//! Repeating the nodes of one graph in another.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{Graph, GraphBuilder, Node, NodeKind, Result, ValueId};

/// From the values of one graph to those of another.
pub(super) type Renaming = HashMap<ValueId, ValueId>;

fn renamed(values: &[ValueId], renaming: &Renaming) -> Option<Vec<ValueId>> {
    values.iter().map(|value| renaming.get(value).copied()).collect()
}

/// Leaves out the nodes that `kind_of` refuses, and those that lack an operand.
fn copy_some(
    nodes: &[Node],
    builder: &mut GraphBuilder,
    renaming: &mut Renaming,
    kind_of: fn(&NodeKind) -> Option<NodeKind>,
) -> Result<()> {
    for node in nodes {
        if let Some((inputs, kind)) = renamed(&node.inputs, renaming).zip(kind_of(&node.kind)) {
            renaming.extend(node.outputs.iter().copied().zip(builder.push(kind, &inputs)?));
            builder.credit(node.site.as_ref());
        }
    }
    Ok(())
}

/// `renaming` has the builder's inputs, which are all that the nodes and outputs need.
pub(super) fn finish_with(
    mut builder: GraphBuilder,
    mut renaming: Renaming,
    nodes: &[Node],
    outputs: &[ValueId],
) -> Result<Graph> {
    copy_some(nodes, &mut builder, &mut renaming, |kind| Some(kind.clone()))?;
    Ok(builder.finish(&renamed(outputs, &renaming).expect("each value is an input or a node's result")))
}

fn begin(whole: &Graph, inputs: &[ValueId]) -> (GraphBuilder, Renaming) {
    let mut builder = GraphBuilder::default();
    let renaming = inputs.iter().map(|&input| (input, builder.input(whole.type_of(input).clone()))).collect();
    (builder, renaming)
}

/// Some nodes of a graph as a graph of their own.
pub fn extract(whole: &Graph, inputs: &[ValueId], nodes: &[Node], outputs: &[ValueId]) -> Result<Graph> {
    let (builder, renaming) = begin(whole, inputs);
    finish_with(builder, renaming, nodes, outputs)
}

/// Effects must not happen twice, so the host's callbacks are left out, with all that depends on them.
pub(super) fn copy_without_effects(nodes: &[Node], builder: &mut GraphBuilder, renaming: &mut Renaming) -> Result<()> {
    copy_some(nodes, builder, renaming, |kind| match kind {
        _ if !kind.has_effects() => Some(kind.clone()),
        NodeKind::Cond { if_true, if_false } => {
            Some(NodeKind::Cond { if_true: without_effects(if_true)?, if_false: without_effects(if_false)? })
        }
        NodeKind::Loop { condition, body } => {
            Some(NodeKind::Loop { condition: without_effects(condition)?, body: without_effects(body)? })
        }
        _ => None,
    })
}

fn without_effects(graph: &Graph) -> Option<Arc<Graph>> {
    let (mut builder, mut renaming) = begin(graph, graph.inputs());
    copy_without_effects(graph.nodes(), &mut builder, &mut renaming).ok()?;
    Some(Arc::new(builder.finish(&renamed(graph.outputs(), &renaming)?)))
}
