//! Removes the nodes on which neither an output nor an effect depends, even those that could have failed.

use std::collections::BTreeSet;

use pelton_ir::{Graph, NodeKind, Result};

use crate::Rewriter;

pub fn remove_dead_code(graph: &Graph) -> Result<Graph> {
    let live = live_nodes(graph);
    if live.len() == graph.nodes().len() {
        return Ok(graph.clone());
    }
    let mut rewriter = Rewriter::new(graph);
    live.into_iter().try_for_each(|position| rewriter.copy(&graph.nodes()[position]))?;
    Ok(rewriter.finish())
}

/// The positions of the nodes that an output or an effect needs, in order.
pub(crate) fn live_nodes(graph: &Graph) -> Vec<usize> {
    let mut is_read = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|output| is_read[output.index()] = true);
    let measures = graph.nodes().iter().any(|node| matches!(node.kind, NodeKind::Measure(_)));
    let (mut live, mut symbols) = (Vec::with_capacity(graph.nodes().len()), BTreeSet::new());
    for (position, node) in graph.nodes().iter().enumerate().rev() {
        let is_live = match &node.kind {
            NodeKind::Measure(symbol) => symbols.contains(symbol),
            kind => node.outputs.iter().any(|output| is_read[output.index()]) || kind.has_effects(),
        };
        if !is_live {
            continue;
        }
        node.inputs.iter().for_each(|input| is_read[input.index()] = true);
        if measures {
            graph.for_each_size(node, &mut |size| {
                size.for_each_symbol(&mut |symbol| _ = symbols.insert(symbol.clone()))
            });
            symbols.extend(node.kind.regions().flat_map(|region| region.free_symbols()));
        }
        live.push(position);
    }
    live.reverse();
    live
}
