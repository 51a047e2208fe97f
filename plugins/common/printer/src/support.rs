//! Which nodes can be planned and printed.

use pelton_ir::{Composite, DType, Graph, Node, NodeKind, Op, ValueId, lookup};

use crate::dialect::Dialect;

/// Whether every node can run, whatever its sizes are.
pub fn supports<D: Dialect>(graph: &Graph) -> bool {
    graph.nodes().iter().all(|node| supports_node::<D>(graph, node).unwrap_or(false))
}

/// Gives `None` for an operation that is not listed here. The host then decomposes that, or refuses it.
fn supports_node<D: Dialect>(graph: &Graph, node: &Node) -> Option<bool> {
    let dtypes = |values: &[ValueId]| {
        values.iter().map(|&value| graph.type_of(value).tensor().ok().map(|ty| ty.dtype)).collect::<Option<Vec<_>>>()
    };
    let (operands, results) = (dtypes(&node.inputs)?, dtypes(&node.outputs)?);
    let NodeKind::Op(op) = &node.kind else { return Some(matches!(node.kind, NodeKind::Callback { .. })) };
    let can_compute = D::HAS_FLOAT64 || !(operands.contains(&DType::F64) || results.contains(&DType::F64));
    lookup!(op, {
        _ if op.is_elementwise() => D::expression(op, &operands.iter().map(|&dtype| ("x", dtype)).collect::<Vec<_>>()).is_some(),
        Op::Full { .. } | Op::Copy | Op::After | Op::Require(_) | Op::Concat { .. } | Op::Gather { .. } => true,
        Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) => true,
        Op::SliceUpdate { .. } | Op::Scatter { .. } => op.only_moves_elements() || can_compute,
        Op::Iota { .. } | Op::Random { .. } | Op::Reduce { .. } | Op::ArgReduce { .. } | Op::Scan { .. } => can_compute,
        Op::ArgSort { .. } | Op::SearchSorted { .. } | Op::Nonzero { .. } | Op::CheckIndex { .. } => can_compute,
        Op::MatMul | Op::IntegerMatMul | Op::MaxPool(_) => can_compute,
        Op::Conv(_) | Op::ConvTranspose { .. } | Op::ConvWeightGrad { .. } => can_compute,
        // The settings of an optimizer are always float64.
        Op::Composite(Composite::Adam { .. } | Composite::Sgd { .. }) => D::HAS_FLOAT64 || results[0] != DType::F64,
        Op::Composite(
            Composite::Linear | Composite::IntegerConv(_)
            | Composite::BiasedConv(_) | Composite::BiasedConvTranspose { .. }
            | Composite::Dequantize { .. } | Composite::QuantizedLinear { .. }
            | Composite::CappedAttention { .. } | Composite::Rotary { .. }
            | Composite::Softmax { .. } | Composite::SoftmaxGrad { .. }
            | Composite::Norm { .. } | Composite::NormGrad { .. }
            | Composite::CrossEntropy { .. } | Composite::CrossEntropyGrad { .. }
            | Composite::Attention { .. } | Composite::AttentionGrad { .. }
            | Composite::SparseProduct { .. } | Composite::SampledProduct { .. },
        ) => can_compute,
    })
}
