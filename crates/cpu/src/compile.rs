//! The passes that a graph goes through before it runs on the CPU.

use pelton_compiler::{everywhere, remove_dead_code};
use pelton_ir::{Graph, Result};

pub(crate) fn optimize(graph: &Graph) -> Result<Graph> {
    everywhere(graph, &|graph| remove_dead_code(graph))
}
