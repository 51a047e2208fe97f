//! Makes a graph show the values of each operation to its host.

use std::cell::RefCell;

use pelton_ir::{Graph, NodeKind, Op, Result, Site};

use crate::dead_code::live_nodes;
use crate::{Rewriter, everywhere};

/// A callback that gets an operation's operands, and then its results if it has run.
pub struct Probe {
    pub op: Op,
    pub site: Option<Site>,
    pub operand_count: usize,
    /// Only an operation that can fail is also shown before.
    pub has_run: bool,
}

pub struct Probed {
    pub graph: Graph,
    pub probes: Vec<Probe>,
    /// For each node, the position of the one that it was made for.
    pub origins: Vec<usize>,
}

/// The probes are the callbacks from the number `first` on.
pub fn add_probes(graph: &Graph, first: usize) -> Result<Probed> {
    let found = RefCell::new((Vec::new(), Vec::new()));
    let graph = everywhere(graph, &|graph| {
        let ((probes, origins), mut rewriter) = (&mut *found.borrow_mut(), Rewriter::new(graph));
        // The outermost graph comes last.
        origins.clear();
        for position in live_nodes(graph) {
            let (node, before) = (&graph.nodes()[position], probes.len());
            let mut probe = |rewriter: &mut Rewriter<'_>, has_run: bool| {
                let NodeKind::Op(op) = &node.kind else { return Ok(()) };
                if has_run || op.can_fail_on_values(graph.type_of(node.outputs[0]).tensor()?.dtype) {
                    let shown = [&node.inputs[..], if has_run { &node.outputs[..] } else { &[] }].concat();
                    let callback = NodeKind::Callback { function: first + probes.len(), results: Vec::new() };
                    rewriter.push(callback, &rewriter.values(&shown))?;
                    let (op, site, operand_count) = (op.clone(), node.site.clone(), node.inputs.len());
                    probes.push(Probe { op, site, operand_count, has_run });
                }
                Result::<()>::Ok(())
            };
            probe(&mut rewriter, false)?;
            rewriter.copy(node)?;
            probe(&mut rewriter, true)?;
            origins.extend(std::iter::repeat_n(position, 1 + probes.len() - before));
        }
        Ok(rewriter.finish())
    })?;
    let (probes, origins) = found.into_inner();
    Ok(Probed { graph, probes, origins })
}
