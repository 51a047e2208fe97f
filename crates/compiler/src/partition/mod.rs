//! Divides a graph among devices, which are known here only by number.

mod assign;
mod segments;

use pelton_ir::{Graph, Node, Result, ValueId};

pub use self::assign::{Devices, alone};

/// A graph as steps, which run in order. They name the values of `graph`.
pub struct Partition {
    /// Without dead nodes, and with the composites written out that their device does not claim.
    pub graph: Graph,
    pub parts: Vec<Part>,
}

pub enum Part {
    /// Operations and callbacks that one device compiles together.
    Segment { device: usize, graph: Graph, inputs: Vec<ValueId>, outputs: Vec<ValueId> },
    /// What no device is given: control flow, lists, measures, collectives, and constants that are only uploaded.
    Single { device: usize, node: Node },
}

/// `wanted` has each node's first choice of device. A node without one goes where its result is read, or else to the
/// host. Regions are left as they are.
pub fn partition(graph: &Graph, devices: &Devices<'_>, wanted: &[Option<usize>]) -> Result<Partition> {
    let (graph, seats) = assign::assign(graph, devices, wanted)?;
    Ok(Partition { parts: segments::group(&graph, &seats, devices.host)?, graph })
}
