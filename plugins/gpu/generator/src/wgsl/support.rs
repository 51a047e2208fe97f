//! Which nodes can be planned and written as WGSL.

use pelton_ir::{Composite, DType, Graph, Node, NodeKind, Op, ValueId, lookup};

use super::scalar;

/// Whether every node can run, whatever its sizes are.
pub fn supports(graph: &Graph) -> bool {
    graph.nodes().iter().all(|node| supports_node(graph, node).unwrap_or(false))
}

/// Gives `None` for an operation that is not listed here. The host then decomposes that, or refuses it.
fn supports_node(graph: &Graph, node: &Node) -> Option<bool> {
    let dtypes = |values: &[ValueId]| {
        values.iter().map(|&value| graph.type_of(value).tensor().ok().map(|ty| ty.dtype)).collect::<Option<Vec<_>>>()
    };
    let (operands, results) = (dtypes(&node.inputs)?, dtypes(&node.outputs)?);
    let NodeKind::Op(op) = &node.kind else { return Some(matches!(node.kind, NodeKind::Callback { .. })) };
    let is_narrow = !operands.contains(&DType::F64) && !results.contains(&DType::F64);
    lookup!(op, {
        _ if op.is_elementwise() => scalar::supports(op, &operands),
        Op::Full { .. } | Op::Copy | Op::After | Op::Require(_) | Op::Concat { .. } | Op::Gather { .. } => true,
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) => true,
        Op::SliceUpdate { .. } | Op::Scatter { .. } => op.only_moves_elements() || is_narrow,
        Op::Iota { .. } | Op::Random { .. } | Op::Reduce { .. } | Op::ArgReduce { .. } | Op::Scan { .. } => is_narrow,
        Op::ArgSort { .. } | Op::SearchSorted { .. } | Op::Nonzero { .. } | Op::CheckIndex { .. } => is_narrow,
        Op::MatMul | Op::IntegerMatMul | Op::MaxPool(_) => is_narrow,
        Op::Conv(_) | Op::ConvTranspose { .. } | Op::ConvWeightGrad { .. } => is_narrow,
        // The settings of an optimizer are always float64.
        Op::Composite(Composite::Adam { .. } | Composite::Sgd { .. }) => results[0] != DType::F64,
        Op::Composite(
            Composite::Linear | Composite::IntegerConv(_)
            | Composite::Softmax { .. } | Composite::SoftmaxGrad { .. }
            | Composite::Norm { .. } | Composite::NormGrad { .. }
            | Composite::CrossEntropy { .. } | Composite::CrossEntropyGrad { .. }
            | Composite::Attention { .. } | Composite::AttentionGrad { .. }
            | Composite::SparseProduct { .. } | Composite::SampledProduct { .. },
        ) => is_narrow,
    })
}
