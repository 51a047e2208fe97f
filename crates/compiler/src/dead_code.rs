//! Removes the nodes on which neither an output nor an effect depends.

use pelton_ir::{Graph, NodeKind, Result};

use crate::Rewriter;

pub fn remove_dead_code(graph: &Graph) -> Result<Graph> {
    let mut is_read = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|output| is_read[output.index()] = true);
    let mut live = Vec::with_capacity(graph.nodes().len());
    for node in graph.nodes().iter().rev() {
        let stays = node.kind.has_effects() || matches!(node.kind, NodeKind::Measure(_));
        if stays || node.outputs.iter().any(|output| is_read[output.index()]) {
            node.inputs.iter().for_each(|input| is_read[input.index()] = true);
            live.push(node);
        }
    }
    let mut rewriter = Rewriter::new(graph);
    live.into_iter().rev().try_for_each(|node| rewriter.copy(node))?;
    Ok(rewriter.finish())
}
