//! Gathers the nodes of each device into as few segments as their order allows.

use std::collections::HashMap;

use pelton_ir::{Graph, NodeKind, Op, Result};

use super::Part;
use super::assign::Seat;
use crate::{Piece, Uses};

struct Group {
    seat: Seat,
    nodes: Vec<usize>,
}

pub(super) fn group(graph: &Graph, seats: &[Seat], host: usize) -> Result<Vec<Part>> {
    let uses = Uses::of(graph);
    let mut grouper = Grouper { groups: Vec::new(), open: HashMap::new() };
    let (mut constants, mut group_of, mut last_effect) = (Vec::new(), vec![0; seats.len()], 0);
    grouper.restart(host);
    for (position, (node, &seat)) in graph.nodes().iter().zip(seats).enumerate() {
        if !seat.is_compiled && matches!(node.kind, NodeKind::Op(Op::Constant(_))) {
            constants.push(Group { seat, nodes: vec![position] });
        } else if seat.is_compiled {
            let producers = node.inputs.iter().filter_map(|&input| graph.producer(input));
            let earliest = producers.map(|producer| group_of[producer]).max().unwrap_or(0);
            let has_effects = node.kind.has_effects();
            group_of[position] =
                grouper.join(position, seat, if has_effects { earliest.max(last_effect) } else { earliest });
            last_effect = if has_effects { group_of[position] } else { last_effect };
        } else {
            grouper.groups.push(Group { seat, nodes: vec![position] });
            grouper.restart(host);
        }
    }
    let groups = constants.into_iter().chain(grouper.groups).filter(|group| !group.nodes.is_empty());
    groups.map(|group| part(graph, &uses, &group)).collect()
}

struct Grouper {
    groups: Vec<Group>,
    /// The latest group of each device, since the last node that no other may pass.
    open: HashMap<usize, usize>,
}

impl Grouper {
    /// The host comes first, so that the values which it makes for other devices split none of their segments.
    fn restart(&mut self, host: usize) {
        self.open.clear();
        self.begin(Seat { device: host, is_compiled: true });
    }

    fn begin(&mut self, seat: Seat) -> usize {
        self.open.insert(seat.device, self.groups.len());
        self.groups.push(Group { seat, nodes: Vec::new() });
        self.groups.len() - 1
    }

    fn join(&mut self, position: usize, seat: Seat, earliest: usize) -> usize {
        let open = self.open.get(&seat.device).copied().filter(|&group| group >= earliest);
        let group = open.unwrap_or_else(|| self.begin(seat));
        self.groups[group].nodes.push(position);
        group
    }
}

fn part(whole: &Graph, uses: &Uses, Group { seat: Seat { device, is_compiled }, nodes }: &Group) -> Result<Part> {
    if !is_compiled {
        return Ok(Part::Single { device: *device, node: whole.nodes()[nodes[0]].clone() });
    }
    let Piece { graph, inputs, outputs } = Piece::of(whole, uses, nodes, &|_| false)?;
    Ok(Part::Segment { device: *device, graph, inputs, outputs })
}
