//! Gives each node to the first of its devices that can run it, whole or decomposed.

use pelton_ir::{
    Combine, Error, Graph, GraphBuilder, Node, NodeKind, Op, Outputs, Result, TensorType, Term, Type, ValueId, lookup,
};

use crate::Rewriter;
use crate::dead_code::live_nodes;

pub struct Devices<'a> {
    /// Takes a graph of one node.
    pub supports: &'a dyn Fn(usize, &Graph) -> Result<bool>,
    /// Tried in order after a node's first choice.
    pub fallbacks: &'a [usize],
    /// Makes constants, ranges and random numbers where a device cannot. That is no fallback.
    pub host: usize,
    /// Words the error for a first choice and a graph of one node, which no device supports.
    pub refusal: &'a dyn Fn(usize, &Graph) -> Error,
}

#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub device: usize,
    pub is_compiled: bool,
}

/// A node as a graph of its own.
pub fn alone(kind: NodeKind, operands: impl IntoIterator<Item = Type>) -> Result<Graph> {
    let mut builder = GraphBuilder::default();
    let inputs: Vec<_> = operands.into_iter().map(|ty| builder.input(ty)).collect();
    let outputs = builder.push(kind, &inputs)?;
    Ok(builder.finish(&outputs))
}

/// Gives a seat for each node of the new graph.
pub(super) fn assign(graph: &Graph, devices: &Devices<'_>, wanted: &[Option<usize>]) -> Result<(Graph, Vec<Seat>)> {
    let (mut rewriter, mut seats) = (Rewriter::new(graph), Vec::new());
    let live = live_nodes(graph);
    let firsts = first_choices(graph, &live, wanted, devices.host);
    for position in live {
        let (node, first) = (&graph.nodes()[position], firsts[position]);
        let others = if wanted[position].is_some() { devices.fallbacks } else { &[devices.host] };
        let way = match node.kind {
            NodeKind::Op(_) | NodeKind::Callback { .. } => {
                let way_on = |&device: &usize| devices.way_on(device, graph, node).transpose();
                [first].iter().chain(others).find_map(way_on).transpose()?
            }
            _ => Some(Way::Whole(Seat { device: first, is_compiled: false })),
        };
        let Some(way) = way else { return Err((devices.refusal)(first, &extracted(graph, node)?)) };
        let inputs = rewriter.values(&node.inputs);
        let outputs = way.emit(node, &inputs, &mut rewriter, &mut seats)?;
        rewriter.replace(&node.outputs, &outputs)?;
    }
    Ok((rewriter.finish(), seats))
}

fn first_choices(graph: &Graph, live: &[usize], wanted: &[Option<usize>], host: usize) -> Vec<usize> {
    let (mut firsts, mut read_on) = (vec![host; wanted.len()], vec![None; graph.value_count()]);
    for &position in live.iter().rev() {
        let node = &graph.nodes()[position];
        let device = wanted[position].or_else(|| node.outputs.iter().find_map(|output| read_on[output.index()]));
        firsts[position] = device.unwrap_or(host);
        node.inputs.iter().for_each(|input| read_on[input.index()] = Some(firsts[position]));
    }
    firsts
}

/// How a node runs.
enum Way {
    Whole(Seat),
    Decomposed(Graph, Vec<Way>),
}

impl Devices<'_> {
    fn way_on(&self, device: usize, graph: &Graph, node: &Node) -> Result<Option<Way>> {
        if device != self.host && node.kind.is_collective() {
            return Ok(Some(Way::Whole(Seat { device, is_compiled: false })));
        }
        if device == self.host || (self.supports)(device, &extracted(graph, node)?)? {
            return Ok(Some(Way::Whole(Seat { device, is_compiled: true })));
        }
        let NodeKind::Op(op) = &node.kind else { return Ok(None) };
        if matches!(op, Op::Constant(_)) {
            return Ok(Some(Way::Whole(Seat { device: self.host, is_compiled: false })));
        }
        if matches!(op, Op::Full { .. } | Op::Iota { .. } | Op::Random { .. }) {
            return self.way_on(self.host, graph, node);
        }
        let operands: Vec<_> = node.inputs.iter().map(|&input| graph.term(input).ty()).collect();
        let Some(formula) = in_other_words(op, &operands)? else { return Ok(None) };
        let ways = formula.nodes().iter().map(|node| self.way_on(device, &formula, node));
        Ok(ways.collect::<Result<Option<_>>>()?.map(|ways| Way::Decomposed(formula, ways)))
    }
}

fn in_other_words(op: &Op, operands: &[&TensorType]) -> Result<Option<Graph>> {
    let mut builder = GraphBuilder::default();
    let inputs: Vec<_> = operands.iter().map(|&ty| builder.input(ty.clone())).collect();
    if let Op::Composite(composite) = op {
        return composite.decompose(operands).map(Some);
    }
    let result = lookup!(op, {
        // Buffers never change, so a copy is as good as its source.
        Op::After | Op::Copy => inputs[0],
        Op::SliceUpdate { window, combine: Combine::Replace } if window.covers(&operands[0].shape) => {
            let broadcast = NodeKind::Op(Op::Broadcast(window.shape()));
            if operands[0] == operands[1] { inputs[1] } else { builder.push(broadcast, &inputs[1..])?[0] }
        }
    });
    Ok(result.map(|result| builder.finish(&[result])))
}

fn extracted(graph: &Graph, node: &Node) -> Result<Graph> {
    alone(node.kind.clone(), node.inputs.iter().map(|&input| graph.type_of(input).clone()))
}

impl Way {
    fn emit(
        &self,
        node: &Node,
        inputs: &[ValueId],
        rewriter: &mut Rewriter<'_>,
        seats: &mut Vec<Seat>,
    ) -> Result<Outputs<ValueId>> {
        match self {
            Self::Whole(seat) => {
                seats.push(*seat);
                rewriter.push(node.kind.clone(), inputs)
            }
            Self::Decomposed(formula, ways) => {
                let mut ways = ways.iter();
                formula.interpret(inputs.iter().copied(), |node, inputs| {
                    ways.next().expect("each node has a way").emit(node, inputs, rewriter, seats)
                })
            }
        }
    }
}
