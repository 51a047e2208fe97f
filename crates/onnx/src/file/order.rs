//! Puts nodes in an order in which they can run.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use pelton_ir::{Result, bail};

use super::proto::{GraphProto, NodeProto};

/// Sorts the graph and those inside it. Gives the names that it takes from the graphs around it.
pub fn sort_graph(graph: &mut GraphProto) -> Result<HashSet<String>> {
    let mut free = sort_nodes(&mut graph.node)?;
    free.extend(graph.output.iter().map(|output| output.name().to_owned()));
    let sparse = graph.sparse_initializer.iter().map(|tensor| tensor.name());
    graph.names().chain(sparse).for_each(|name| _ = free.remove(name));
    Ok(free)
}

/// Nodes that are in order stay so. Gives the names that they read.
pub fn sort_nodes(nodes: &mut Vec<NodeProto>) -> Result<HashSet<String>> {
    let reads = nodes.iter_mut().map(reads).collect::<Result<Vec<_>>>()?;
    let mut makers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            if makers.insert(name, position).is_some() {
                bail!(Value, "the value {name:?} is computed twice");
            }
        }
    }
    let (mut waiting, mut readers) = (vec![0usize; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (position, names) in reads.iter().enumerate() {
        for &maker in names.iter().filter_map(|name| makers.get(name)) {
            waiting[position] += 1;
            readers[maker].push(position);
        }
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&node| waiting[node] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &reader in &readers[node] {
            waiting[reader] -= 1;
            ready.extend((waiting[reader] == 0).then_some(Reverse(reader)));
        }
    }
    if let Some(mut node) = waiting.iter().position(|&count| count > 0) {
        // Going back along values that are never ready must come round to the cycle itself.
        let mut seen = HashSet::new();
        while seen.insert(node) {
            let sources = reads[node].iter().filter_map(|name| makers.get(name).copied());
            node = sources.filter(|&maker| waiting[maker] > 0).min().unwrap_or(node);
        }
        bail!(Value, "the graph has a cycle: {} depends on its own result", nodes[node].label());
    }
    *nodes = order.into_iter().map(|node| std::mem::take(&mut nodes[node])).collect();
    Ok(reads.into_iter().flatten().collect())
}

/// Gives the names that a node reads, and those that its subgraphs take from outside. It sorts the subgraphs.
pub fn reads(node: &mut NodeProto) -> Result<HashSet<String>> {
    let mut names: HashSet<_> = node.input.iter().cloned().collect();
    for graph in node.subgraphs() {
        names.extend(sort_graph(graph)?);
    }
    names.remove("");
    Ok(names)
}

impl NodeProto {
    /// The words with which messages name the node.
    pub fn label(&self) -> String {
        let op = self.op_type().escape_debug();
        match (self.name(), self.output.iter().find(|name| !name.is_empty())) {
            ("", Some(output)) => format!("the {op} node that gives {output:?}"),
            (name, _) => format!("the {op} node {name:?}"),
        }
    }
}
