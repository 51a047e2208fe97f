//! Which nodes can be planned and written as WGSL.

use pelton_ir::{Combine, Composite, DType, Graph, Node, NodeKind, Op, ValueId};

use super::scalar;

/// Whether every node can run, whatever its sizes are.
pub fn supports(graph: &Graph) -> bool {
    graph.nodes().iter().all(|node| supports_node(graph, node).unwrap_or(false))
}

fn supports_node(graph: &Graph, node: &Node) -> Option<bool> {
    let dtypes = |values: &[ValueId]| {
        values.iter().map(|&value| graph.type_of(value).tensor().ok().map(|ty| ty.dtype)).collect::<Option<Vec<_>>>()
    };
    let (operands, results) = (dtypes(&node.inputs)?, dtypes(&node.outputs)?);
    let NodeKind::Op(op) = &node.kind else { return Some(matches!(node.kind, NodeKind::Callback { .. })) };
    Some(match op {
        Op::Constant(_) | Op::Fused(_) => false,
        _ if op.is_elementwise() => scalar::supports(op, &operands),
        _ if only_moves_elements(op) => true,
        // Their settings are always float64.
        Op::Composite(Composite::Adam { .. } | Composite::Sgd { .. }) => results[0] != DType::F64,
        _ => !operands.contains(&DType::F64) && !results.contains(&DType::F64),
    })
}

fn only_moves_elements(op: &Op) -> bool {
    match op {
        Op::SliceUpdate { combine, .. } | Op::Scatter { combine, .. } => *combine == Combine::Replace,
        Op::Full { .. } | Op::Copy | Op::Require(_) | Op::Concat { .. } | Op::Gather { .. } => true,
        _ => op.is_view(),
    }
}
