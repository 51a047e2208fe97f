//! The passes that a graph goes through before it is planned. Its sizes may be symbolic.

use pelton_compiler::{
    LoopRules, Rewriter, concatenate_updates, form_linear_layers, fuse_epilogues, fuse_loops, merge_accumulations,
    merge_common_nodes, merge_projections, remove_dead_code, simplify, streamline_decoders,
};
use pelton_ir::{Graph, NodeKind, Op, Outputs, Result, ValueId};

use crate::Target;
use crate::lower::has_kernels;

/// Larger loops save little more traffic, and are less likely to be met again.
const MOST_STREAMS: usize = 12;
const MOST_NODES: usize = 32;

const PASSES: &[fn(&Graph) -> Result<Graph>] = &[
    concatenate_updates,
    simplify,
    merge_common_nodes,
    remove_dead_code,
    form_linear_layers,
    streamline_decoders,
    merge_projections,
    merge_accumulations,
    merge_common_nodes,
    remove_dead_code,
];

/// Decomposes, simplifies and fuses.
pub fn optimize(graph: &Graph, target: &Target) -> Result<Graph> {
    let rules = LoopRules {
        is_elementwise: |op, dtype| op.is_elementwise() && !op.can_fail_on_values(dtype),
        can_reduce: |_, _| true,
        // The other half is for a product's operands, and for tensors that are too large to be bound in one piece.
        most_streams: (target.most_buffers / 2).min(MOST_STREAMS),
        most_nodes: MOST_NODES,
    };
    let graph = decompose(graph)?;
    if graph.nodes().len() == 1 {
        return Ok(graph);
    }
    let graph = PASSES.iter().try_fold(graph, |graph, pass| pass(&graph))?;
    fuse_epilogues(&remove_dead_code(&fuse_loops(&graph, rules)?)?)
}

fn decompose(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    for node in graph.nodes() {
        let operands = rewriter.values(&node.inputs);
        let results = push_decomposed(&mut rewriter, &node.kind, &operands)?;
        rewriter.replace(&node.outputs, &results)?;
    }
    Ok(rewriter.finish())
}

fn push_decomposed(rewriter: &mut Rewriter<'_>, kind: &NodeKind, operands: &[ValueId]) -> Result<Outputs<ValueId>> {
    let NodeKind::Op(Op::Composite(composite)) = kind else { return rewriter.push(kind.clone(), operands) };
    if has_kernels(composite) {
        return rewriter.push(kind.clone(), operands);
    }
    let formula = composite.decompose(&operands.iter().map(|&operand| rewriter.tensor(operand)).collect::<Vec<_>>())?;
    formula.interpret(operands.iter().copied(), |node, operands| push_decomposed(rewriter, &node.kind, operands))
}
