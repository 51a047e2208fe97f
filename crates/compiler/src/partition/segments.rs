//! Gathers the nodes of each device into as few segments as their order allows.

use pelton_ir::{Graph, NodeKind, Op, Result};

use super::Part;
use super::assign::Seat;
use crate::{Piece, Uses};

struct Group {
    seat: Seat,
    nodes: Vec<usize>,
}

pub(super) fn group(graph: &Graph, seats: &[Seat], host: usize) -> Result<Vec<Part>> {
    // The host's segment comes first, so that the values which it makes for other devices split none of theirs.
    let on_host = || Group { seat: Seat { device: host, is_compiled: true }, nodes: Vec::new() };
    let (mut constants, mut groups, mut group_of) = (Vec::new(), vec![on_host()], vec![0; seats.len()]);
    // No node joins a group before `barrier`, and no node with effects joins one before `last_effect`.
    let (mut barrier, mut last_effect) = (0, 0);
    for (position, (node, &seat)) in graph.nodes().iter().zip(seats).enumerate() {
        if seat.is_compiled {
            let has_effects = node.kind.has_effects();
            let producers = node.inputs.iter().filter_map(|&input| Some(group_of[graph.producer(input)?]));
            let earliest = producers.chain(has_effects.then_some(last_effect)).fold(barrier, usize::max);
            let open = (earliest..groups.len()).rfind(|&group| groups[group].seat.device == seat.device);
            group_of[position] = open.unwrap_or(groups.len());
            match open {
                Some(group) => groups[group].nodes.push(position),
                None => groups.push(Group { seat, nodes: vec![position] }),
            }
            last_effect = if has_effects { group_of[position] } else { last_effect };
        } else if matches!(node.kind, NodeKind::Op(Op::Constant(_))) {
            constants.push(Group { seat, nodes: vec![position] });
        } else {
            groups.extend([Group { seat, nodes: vec![position] }, on_host()]);
            barrier = groups.len() - 1;
        }
    }
    let uses = Uses::of(graph);
    let groups = constants.iter().chain(&groups).filter(|group| !group.nodes.is_empty());
    groups.map(|group| part(graph, &uses, group)).collect()
}

fn part(whole: &Graph, uses: &Uses, Group { seat: Seat { device, is_compiled }, nodes }: &Group) -> Result<Part> {
    if !is_compiled {
        return Ok(Part::Single { device: *device, node: whole.nodes()[nodes[0]].clone() });
    }
    let Piece { graph, inputs, outputs } = Piece::of(whole, uses, nodes, &|_| false)?;
    Ok(Part::Segment { device: *device, graph, inputs, outputs })
}
