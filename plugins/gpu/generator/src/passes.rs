//! The passes that a graph goes through before it is planned.

use pelton_compiler::{LoopRules, Rewriter, fuse_loops, merge_common_nodes, remove_dead_code, simplify};
use pelton_ir::{Graph, NodeKind, Op, Outputs, Result, ValueId};

use crate::lower::has_kernels;

/// Larger loops save little more traffic, and are less likely to be met again.
const MOST_STREAMS: usize = 12;
const MOST_NODES: usize = 32;

/// Decomposes, simplifies and fuses, for a device on which a kernel can have so many buffers.
pub fn optimize(graph: &Graph, most_buffers: usize) -> Result<Graph> {
    let rules = LoopRules {
        is_elementwise: |op, dtype| op.is_elementwise() && !op.can_fail_on_values(dtype),
        can_reduce: |_, _| true,
        // The other half is for tensors that are too large to be bound in one piece.
        most_streams: (most_buffers / 2).min(MOST_STREAMS),
        most_nodes: MOST_NODES,
    };
    let graph = remove_dead_code(&merge_common_nodes(&simplify(&decompose(graph)?)?)?)?;
    remove_dead_code(&fuse_loops(&graph, rules)?)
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
    if has_kernels(composite, rewriter.tensor(operands[0])) {
        return rewriter.push(kind.clone(), operands);
    }
    let formula = composite.decompose(&operands.iter().map(|&operand| rewriter.tensor(operand)).collect::<Vec<_>>())?;
    formula.interpret(operands.iter().copied(), |node, operands| push_decomposed(rewriter, &node.kind, operands))
}
