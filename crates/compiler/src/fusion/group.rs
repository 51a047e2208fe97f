//! The nodes of one loop: which may come together, and the operation that they become.

use std::sync::Arc;

use pelton_ir::{Axes, Fused, FusedStep, Graph, Node, NodeKind, Op, Result, Shape, TensorType, Term, ValueId, lookup};
use smallvec::{SmallVec, smallvec};

use super::LoopRules;
use crate::{Rewriter, Uses, is_product};

type Values = SmallVec<[ValueId; 16]>;

pub(super) struct Group<'a> {
    /// The positions of its nodes, in order.
    members: SmallVec<[usize; 16]>,
    /// The positions that the loop visits.
    shape: &'a Shape,
    /// The axes along which all its reductions run.
    reduced: Option<Axes>,
    /// How many computations outside any group came before its first node.
    pub opened: usize,
}

impl<'a> Group<'a> {
    pub fn is_single(&self) -> bool {
        self.members.len() == 1
    }

    pub fn reduces(&self) -> bool {
        self.reduced.is_some()
    }

    fn has(&self, position: usize) -> bool {
        self.members.binary_search(&position).is_ok()
    }
}

/// The graph whose nodes are being grouped.
pub(super) struct Source<'a> {
    pub graph: &'a Graph,
    pub uses: Uses,
    pub rules: LoopRules,
}

impl<'a> Source<'a> {
    /// The group that has only this node, if a loop can do the node's work.
    pub fn alone(&self, position: usize, opened: usize) -> Option<Group<'a>> {
        let Node { kind: NodeKind::Op(op), inputs, outputs, .. } = self.node(position) else { return None };
        let last = self.tensor(*inputs.last()?)?;
        let (ty, reduced) = lookup!(*op, {
            Op::Reduce { reduction, axes, .. } if (self.rules.can_reduce)(reduction, last.dtype) => (last, Some(axes)),
            Op::Concat { .. } if inputs.iter().all(|&part| self.tensor(part) == Some(last)) => (last, None),
            _ if (self.rules.is_elementwise)(op, last.dtype) => (self.tensor(outputs[0])?, None),
        })?;
        Some(Group { members: smallvec![position], shape: &ty.shape, reduced, opened })
    }

    /// Whether the node reads a result of the group.
    pub fn feeds(&self, group: &Group<'_>, position: usize) -> bool {
        self.node(position).inputs.iter().any(|&input| self.maker(group, input).is_some())
    }

    /// Whether the node and the group both read a value of the loop's full size.
    pub fn shares_operand(&self, group: &Group<'_>, position: usize) -> bool {
        let is_full = |&&input: &&ValueId| {
            !group.shape.is_empty() && self.tensor(input).is_some_and(|ty| ty.shape == *group.shape)
        };
        let is_read = |input| group.members.iter().any(|&member| self.node(member).inputs.contains(input));
        self.node(position).inputs.iter().filter(is_full).any(is_read)
    }

    /// Whether the node is a reduction, and a later one runs along the same axes of its operand, as for a range.
    pub fn has_twin(&self, position: usize) -> bool {
        let axes = |at: usize| lookup!(self.node(at).kind, { NodeKind::Op(Op::Reduce { axes, .. }) => axes, });
        let readers = self.uses.readers(self.node(position).inputs[0]);
        axes(position).is_some_and(|own| readers.iter().any(|&reader| reader > position && axes(reader) == Some(own)))
    }

    /// Both groups as one, if one loop can do that.
    pub fn merged(&self, a: &Group<'a>, b: &Group<'a>) -> Option<Group<'a>> {
        let axes_agree = a.reduced.zip(b.reduced).is_none_or(|(a, b)| a == b);
        if a.shape != b.shape || !axes_agree || a.members.len() + b.members.len() > self.rules.most_nodes {
            return None;
        }
        let mut members: SmallVec<_> = a.members.iter().chain(&b.members).copied().collect();
        members.sort_unstable();
        let group = Group { members, shape: a.shape, reduced: a.reduced.or(b.reduced), opened: a.opened.min(b.opened) };
        if group.reduced.is_some() && self.is_epilogue(&group) {
            return None;
        }
        let mut read = group.members.iter().flat_map(|&member| &self.node(member).inputs);
        let reads_an_ending = read.any(|&input| self.maker(&group, input).is_some_and(is_ending));
        let written =
            |result| self.maker(&group, result).filter(|node| is_ending(node)).map_or(1, |node| node.inputs.len());
        let streams = self.operands(&group).len() + self.results(&group).into_iter().map(written).sum::<usize>();
        (!reads_an_ending && streams <= self.rules.most_streams).then_some(group)
    }

    pub fn emit(&self, group: &Group<'_>, rewriter: &mut Rewriter<'_>) -> Result<()> {
        let (operands, results) = (self.operands(group), self.results(group));
        if group.is_single() || results.is_empty() {
            return group.members.iter().try_for_each(|&member| rewriter.copy(self.node(member)));
        }
        let mut nodes: Vec<_> = group.members.iter().map(|&member| self.node(member)).collect();
        nodes.sort_by_key(|node| is_ending(node));
        let (mut values, mut steps) = (operands.clone(), Vec::new());
        let number = |values: &Values, value| values.iter().position(|known| known == value).expect("defined earlier");
        for node in nodes {
            for node in node.inputs.iter().filter_map(|&input| self.constant(input)).chain([node]) {
                if let NodeKind::Op(op) = &node.kind
                    && !values.contains(&node.outputs[0])
                {
                    steps.push(FusedStep {
                        op: op.clone(),
                        inputs: node.inputs.iter().map(|input| number(&values, input)).collect(),
                    });
                    values.push(node.outputs[0]);
                }
            }
        }
        let fused = Fused::new(operands.len(), steps, results.iter().map(|result| number(&values, result)).collect())?;
        let outputs = rewriter.push(NodeKind::Op(Op::Fused(Arc::new(fused))), &rewriter.values(&operands))?;
        rewriter.replace(&results, &outputs)
    }

    /// Whether it is the only reader of a product of its own shape. It then runs best inside that product, which a
    /// reduction would prevent.
    fn is_epilogue(&self, group: &Group<'_>) -> bool {
        self.operands(group).into_iter().any(|operand| {
            self.graph.term(operand).op().is_some_and(is_product)
                && self.tensor(operand).is_some_and(|ty| ty.shape == *group.shape)
                && self.uses.readers(operand).iter().all(|&reader| group.has(reader))
        })
    }

    /// In the order in which they are first read, so that the first sets the memory order as it did before.
    fn operands(&self, group: &Group<'_>) -> Values {
        let mut operands = Values::new();
        for &input in group.members.iter().flat_map(|&member| &self.node(member).inputs) {
            if !operands.contains(&input) && self.maker(group, input).is_none() && self.constant(input).is_none() {
                operands.push(input);
            }
        }
        operands
    }

    fn results(&self, group: &Group<'_>) -> Values {
        let is_read_outside = |&value: &ValueId| {
            self.uses.is_output(value) || self.uses.readers(value).iter().any(|&reader| !group.has(reader))
        };
        group.members.iter().map(|&member| self.node(member).outputs[0]).filter(is_read_outside).collect()
    }

    /// The member that makes a value.
    fn maker(&self, group: &Group<'_>, value: ValueId) -> Option<&'a Node> {
        self.graph.producer(value).filter(|&producer| group.has(producer)).map(|producer| self.node(producer))
    }

    /// The node of a number, which each loop that reads it gets as a step.
    fn constant(&self, value: ValueId) -> Option<&'a Node> {
        let node = self.graph.term(value).node()?;
        matches!(&node.kind, NodeKind::Op(op @ Op::Full { .. }) if Fused::admits(op)).then_some(node)
    }

    fn node(&self, position: usize) -> &'a Node {
        &self.graph.nodes()[position]
    }

    fn tensor(&self, value: ValueId) -> Option<&'a TensorType> {
        self.graph.type_of(value).tensor().ok()
    }
}

/// Whether the node's result is complete only when the loop is, so that no step can read it.
pub(super) fn is_ending(node: &Node) -> bool {
    matches!(node.kind, NodeKind::Op(Op::Reduce { .. } | Op::Concat { .. }))
}
