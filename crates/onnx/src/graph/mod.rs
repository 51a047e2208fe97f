//! A file's graph, checked and ready to walk: names are numbers, functions are inlined, and attributes are read.

mod liveness;
mod port;
mod precision;
mod resolve;
mod survey;
mod types;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::sync::Arc;

use pelton_ir::{Error, ErrorKind, Result, ensure};

pub use self::port::{Dimension, Port, ValueType};
use self::precision::Need;
pub use self::survey::Example;
use self::types::Types;
pub(crate) use self::walk::{Context, Driver, walk, walk_part};
use crate::file::File;
use crate::ops::{Constraints, Declared, Lowering};
use crate::value::Value;

/// Numbers the values of a whole model, those of subgraphs included.
pub(crate) type Id = usize;

pub(crate) struct Node {
    pub name: String,
    pub op: String,
    /// The words with which messages name the node.
    pub label: String,
    /// A node that cannot run has no lowering, and is among the model's problems.
    pub lowering: Option<Lowering>,
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Option<Id>>,
    pub bodies: Vec<Body>,
    constraints: Constraints,
    /// For each input, the form in which the operator needs a value of half precision.
    needs: Vec<Need>,
    /// No later node reads these values, so the walk drops them after this one.
    releases: Vec<Id>,
}

#[derive(Default)]
pub(crate) struct Body {
    pub inputs: Vec<Id>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Id>,
    declared_inputs: Vec<Declared>,
    declared_outputs: Vec<Declared>,
}

/// An initializer, or what a Constant node holds.
pub(crate) struct Constant {
    pub id: Id,
    pub name: String,
    pub value: Value,
    /// The number of the place where the file stores the value, if it stores it as a tensor.
    pub site: Option<usize>,
    pub is_initializer: bool,
}

/// A reason why a file cannot run.
pub struct Problem {
    pub reason: String,
    /// The label of the node, or empty.
    pub node: String,
    kind: ErrorKind,
}

impl Problem {
    fn new(error: &Error, node: &str) -> Self {
        Self { reason: error.to_string(), node: node.into(), kind: error.kind() }
    }
}

pub struct Model {
    pub(crate) file: Arc<File>,
    pub(crate) body: Body,
    pub(crate) constants: Vec<Constant>,
    types: Types,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    problems: Vec<Problem>,
}

impl Model {
    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// The values that the main graph computes, in order, each with its operator and the name of its node.
    pub fn inner_values(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        let nodes = self.file.graph().node.iter().filter(|node| node.op_type() != "Constant");
        let values = nodes.flat_map(|node| node.output.iter().map(move |name| (&**name, node.op_type(), node.name())));
        values.filter(|(name, ..)| !name.is_empty())
    }

    /// The operators that the outputs need, those in subgraphs and functions included.
    pub fn operators(&self) -> BTreeSet<&str> {
        let mut operators = BTreeSet::new();
        self.body.for_each_node(&mut |node| _ = operators.insert(&*node.op));
        operators
    }

    /// The past and the present of each cache that an operator may update in place. Since nothing else reads such a
    /// past, its memory never comes to hold anything but the cache.
    pub fn caches(&self) -> Vec<(&str, &str)> {
        let mut reads: BTreeMap<&str, usize> = BTreeMap::new();
        self.file.graph().visit(&mut |graph| {
            let readers = graph.node.iter().filter(|node| node.op_type() != "Shape");
            let names = readers.flat_map(|node| node.input.iter().map(|name| &**name));
            names.chain(graph.output.iter().map(|it| it.name())).for_each(|name| *reads.entry(name).or_default() += 1);
        });
        let mut caches = Vec::new();
        for node in &self.file.graph().node {
            let ports: &[_] = match node.op_type() {
                "GroupQueryAttention" => &[(3, 1), (4, 2)],
                "TensorScatter" => &[(0, 0)],
                _ => &[],
            };
            let named = ports.iter().filter_map(|&(past, present)| node.input.get(past).zip(node.output.get(present)));
            caches.extend(named.map(|(past, present)| (&**past, &**present)).filter(|(past, _)| reads[past] == 1));
        }
        caches
    }

    /// Refuses a model with problems, in one message.
    pub fn check_runnable(&self) -> Result<()> {
        const MOST_NAMED: usize = 20;
        let mut by_reason: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for Problem { reason, node, .. } in &self.problems {
            by_reason.entry(reason).or_default().extend((!node.is_empty()).then_some(&**node));
        }
        let mut message = String::from("the model cannot run:");
        for (reason, nodes) in by_reason {
            let (named, others) = nodes.split_at(nodes.len().min(MOST_NAMED));
            let _ = write!(message, "\n  {reason}{}{}", if named.is_empty() { "" } else { ", in " }, named.join(", "));
            message.extend((!others.is_empty()).then(|| format!(" and {} more", others.len())));
        }
        let is_lacking = self.problems.iter().any(|problem| problem.kind == ErrorKind::Unsupported);
        let kind = if is_lacking { ErrorKind::Unsupported } else { ErrorKind::Value };
        if self.problems.is_empty() { Ok(()) } else { Err(Error::new(kind, message)) }
    }

    /// `feed` has an entry for each input.
    pub(crate) fn check_feed(&self, feed: &[Option<Value>]) -> Result<()> {
        ensure!(feed.len() == self.inputs.len(), Value, "needs {} inputs, not {}", self.inputs.len(), feed.len());
        let is_missing = |(port, value): &(&Port, &Option<Value>)| {
            value.is_none() && !port.has_default && !matches!(port.ty, ValueType::Optional(_))
        };
        let missing: Vec<_> = self.inputs.iter().zip(feed).filter(is_missing).map(|(port, _)| &port.name).collect();
        ensure!(missing.is_empty(), Value, "the required inputs {missing:?} are missing");
        for (port, value) in self.inputs.iter().zip(feed) {
            let named = |cause: Error| Error::new(cause.kind(), format!("the input {:?} {cause}", port.name));
            value.iter().try_for_each(|value| port.ty.check(value).map_err(named))?;
        }
        Ok(())
    }
}

impl Body {
    /// Visits the nodes of its subgraphs too, each before the node that holds it.
    pub fn for_each_node<'a>(&'a self, visit: &mut dyn FnMut(&'a Node)) {
        for node in &self.nodes {
            node.bodies.iter().for_each(|body| body.for_each_node(visit));
            visit(node);
        }
    }
}
