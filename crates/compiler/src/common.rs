//! Computes once what a graph computes several times.
//!
//! `After` gives a value of its own, so what follows from it is never merged with what follows from its operand.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use pelton_ir::{Effect, Graph, Node, NodeKind, Op, Result};

use crate::Rewriter;

/// Constants that begin with so many equal bytes share a key, which at worst leaves two of them unmerged.
const HASHED_BYTES: usize = 256;

pub fn merge_common_nodes(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    let mut seen = HashMap::<_, &Node>::with_capacity(graph.nodes().len());
    for node in graph.nodes() {
        if let NodeKind::Op(op) = &node.kind
            && can_merge(op)
        {
            let bytes = if let Op::Constant(literal) = op { literal.bytes() } else { &[] };
            // The text tells 0.0 from -0.0, which `==` does not; and `==` keeps apart all NaNs, which the text does not.
            match seen.entry((
                format!("{op:?}"),
                rewriter.values(&node.inputs),
                &bytes[..bytes.len().min(HASHED_BYTES)],
            )) {
                Entry::Occupied(first) if first.get().kind == node.kind => {
                    rewriter.replace(&node.outputs, &rewriter.values(&first.get().outputs))?;
                    continue;
                }
                entry => _ = entry.insert_entry(node),
            }
        }
        rewriter.copy(node)?;
    }
    Ok(rewriter.finish())
}

fn can_merge(op: &Op) -> bool {
    // Filling a tensor anew costs less than keeping its memory, and lets each reader write over its own.
    matches!(op.effect(), Effect::Pure | Effect::Orders) && !matches!(op, Op::Full { ty, .. } if ty.rank() > 0)
}
