//! Gives each BatchNormalization running statistics of its own.
//!
//! Exporters merge equal tensors, and so an untrained layer's variance with its scale. Training must tell them apart.

use std::collections::{HashMap, HashSet};

use super::proto::{GraphProto, TensorProto};

/// Records what [`unshare`] has changed in a graph.
#[derive(Default)]
pub struct Changes {
    /// Each added initializer has the position of the initializer that it copies, and its own position.
    pub copies: Vec<(usize, usize)>,
    /// Each BatchNormalization has its position among the nodes, and the inputs that it had.
    inputs: Vec<(usize, Vec<String>)>,
}

impl Changes {
    pub fn undo(&self, graph: &mut GraphProto) {
        graph.initializer.truncate(graph.initializer.len() - self.copies.len());
        self.inputs.iter().for_each(|(position, inputs)| graph.node[*position].input.clone_from(inputs));
    }
}

pub fn unshare(graph: &mut GraphProto) -> Changes {
    let mut changes = Changes::default();
    let is_norm = |op: &str| op == "BatchNormalization";
    if !graph.node.iter().any(|node| is_norm(node.op_type())) {
        return changes;
    }
    let inputs: HashSet<_> = graph.input.iter().map(|input| input.name()).collect();
    // This maps each name for an initializer, its own or one that an Identity gives it, to the initializer's position.
    let stored = graph.initializer.iter().map(TensorProto::name).zip(0..);
    let mut origins: HashMap<_, _> =
        stored.filter(|(name, _)| !inputs.contains(name)).map(|(name, at)| (name.to_owned(), at)).collect();
    let mut readers = vec![0usize; graph.initializer.len()];
    for node in &graph.node {
        let read: Vec<usize> = node.input.iter().filter_map(|name| origins.get(name).copied()).collect();
        match (node.op_type(), &read[..], &node.output[..]) {
            ("Identity", &[origin], [alias]) => _ = origins.insert(alias.clone(), origin),
            _ => read.into_iter().for_each(|origin| readers[origin] += 1),
        }
    }
    for (position, node) in graph.node.iter_mut().enumerate().filter(|(_, node)| is_norm(node.op_type())) {
        changes.inputs.push((position, node.input.clone()));
        let result = node.output.first().cloned().unwrap_or_default();
        for (input, statistic) in node.input.iter_mut().skip(3).zip(["running_mean", "running_var"]) {
            let Some(&origin) = origins.get(input) else { continue };
            readers[origin] -= 1;
            if readers[origin] == 0 {
                *input = graph.initializer[origin].name().into();
            } else {
                *input = format!("{result}::{statistic}");
                changes.copies.push((origin, graph.initializer.len()));
                graph.initializer.push(TensorProto { name: Some(input.clone()), ..graph.initializer[origin].clone() });
            }
        }
    }
    changes
}
