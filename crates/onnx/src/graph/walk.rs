//! Applies a graph's nodes one by one. That computes it or, in a trace, records it.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use pelton_ir::{Result, ensure, error};
use pelton_runtime::site;
use pelton_tensor::{Tensor, trace};

use super::precision::Precision;
use super::{Body, Id, Model, Node, ValueType};
use crate::ops::{Call, Declared};
use crate::value::Value;

/// The bytes that constant folding may write, beside a multiple of the weights, which may have to be unpacked.
const FOLDING_BYTES: usize = 256 << 20;
const FOLDING_PER_WEIGHT_BYTE: usize = 64;
/// Loops that a trace writes out stop at so many nodes.
const MOST_TRACED_NODES: usize = 1 << 20;

/// The caller of a walk, such as a session or a module, which the nodes can ask and tell things.
pub(crate) trait Driver {
    /// Says whether the nodes of this operator are in training mode. None leaves that to each node.
    fn training(&self, _op: &str) -> Option<bool> {
        None
    }

    /// The walk calls this after each node, and ends if it fails. By default it only lets the user interrupt.
    fn check(&self, _results: &[Value]) -> Result<()> {
        Ok(pelton_runtime::sync::poll()?)
    }

    /// Keeps a running statistic's new value, in training.
    fn update(&self, _constant: Id, _value: &Tensor) -> Result<()> {
        Ok(())
    }
}

/// `constants` go with those of the model, and `feed` with its inputs.
pub(crate) fn walk(
    model: &Model,
    constants: Vec<Value>,
    feed: Vec<Option<Value>>,
    driver: &dyn Driver,
) -> Result<Vec<Value>> {
    with_walk(model, constants, feed, driver, |walk| {
        walk.rest_of(&model.body)?.iter().map(|output| output.map_tensors(&mut Ok)).collect()
    })
}

/// As [`walk`], but gives the `wanted` values of the main graph, and applies only the nodes that those need. The value
/// that is `given` needs none.
pub(crate) fn walk_part(
    model: &Model,
    constants: Vec<Value>,
    (feed, given): (Vec<Option<Value>>, Option<(Id, Value)>),
    wanted: &[Id],
    driver: &dyn Driver,
) -> Result<Vec<Value>> {
    let (mut needed, mut nodes): (HashSet<_>, _) = (wanted.iter().copied().collect(), Vec::new());
    let is_given = |id: &Id| given.as_ref().is_some_and(|(given, _)| given == id);
    for node in model.body.nodes.iter().rev() {
        if node.outputs.iter().flatten().any(|id| needed.contains(id) && !is_given(id)) {
            needed.extend(node.inputs.iter().flatten());
            node.bodies.iter().for_each(|body| needed.extend(&body.outputs));
            node.bodies
                .iter()
                .for_each(|body| body.for_each_node(&mut |inner| needed.extend(inner.inputs.iter().flatten())));
            nodes.push(node);
        }
    }
    with_walk(model, constants, feed, driver, |walk| {
        given.into_iter().for_each(|(id, value)| walk.values.borrow_mut()[id] = Some(value));
        for node in nodes.into_iter().rev() {
            // A wanted value may be one that the node is the last to read.
            let kept: Vec<_> =
                wanted.iter().filter(|id| node.releases.contains(id)).map(|&id| (id, walk.get(id))).collect();
            walk.node(node).map_err(|error| error.within(&node.label))?;
            kept.into_iter().for_each(|(id, value)| walk.values.borrow_mut()[id] = value.ok());
        }
        wanted.iter().map(|&id| walk.output(id)?.map_tensors(&mut Ok)).collect()
    })
}

/// Gives `work` a walk in which the constants and the inputs have their values.
pub(super) fn with_walk<R>(
    model: &Model,
    constants: Vec<Value>,
    feed: Vec<Option<Value>>,
    driver: &dyn Driver,
    work: impl FnOnce(&Walk<'_>) -> R,
) -> R {
    let mut values = vec![None; model.types.len()];
    let precision = Precision::new(model, &constants);
    let bytes =
        |value: &Value| if let Value::Tensor(x) | Value::Codes(x, _) = value { x.ty().known_bytes() } else { 0 };
    let budget = constants.iter().map(bytes).sum::<usize>().saturating_mul(FOLDING_PER_WEIGHT_BYTE);
    model.constants.iter().zip(constants).for_each(|(constant, value)| values[constant.id] = Some(value));
    for ((port, &id), given) in model.inputs.iter().zip(&model.body.inputs).zip(feed) {
        let is_optional = matches!(port.ty, ValueType::Optional(_)) || port.has_default;
        values[id] = given.or(values[id].take()).or(is_optional.then_some(Value::Absent));
    }
    let walk = Walk { values: RefCell::new(values), precision, driver, traced_nodes: Cell::new(0) };
    trace::folding(budget.saturating_add(FOLDING_BYTES), || work(&walk))
}

pub(super) struct Walk<'a> {
    values: RefCell<Vec<Option<Value>>>,
    precision: Precision<'a>,
    driver: &'a dyn Driver,
    traced_nodes: Cell<usize>,
}

impl Walk<'_> {
    /// Goes on past a node that fails. An output that needs such a node, or a missing input, is None.
    pub(super) fn where_possible(&self, body: &Body) -> Result<Vec<Option<Value>>> {
        let interruption = |node| self.node(node).err().filter(|error| error.host().is_some());
        body.nodes.iter().find_map(interruption).map_or(Ok(()), Err)?;
        Ok(body.outputs.iter().map(|&id| self.output(id).ok()).collect())
    }

    fn get(&self, id: Id) -> Result<Value> {
        self.values.borrow()[id].clone().ok_or_else(|| error!(Value, "it needs a value that could not be computed"))
    }

    fn output(&self, id: Id) -> Result<Value> {
        let value = self.get(id)?;
        self.precision.declared(id, if let Value::Dequantized(_) = value { value.tensor()?.into() } else { value })
    }

    fn body(&self, body: &Body, inputs: Vec<Value>) -> Result<Vec<Value>> {
        ensure!(
            inputs.len() == body.inputs.len(),
            Value,
            "the graph takes {} inputs, not {}",
            body.inputs.len(),
            inputs.len()
        );
        body.inputs.iter().zip(inputs).for_each(|(&id, value)| self.values.borrow_mut()[id] = Some(value));
        self.rest_of(body)
    }

    /// Applies the nodes of a body whose inputs already have their values.
    fn rest_of(&self, body: &Body) -> Result<Vec<Value>> {
        self.driver.check(&[])?;
        body.nodes.iter().try_for_each(|node| self.node(node).map_err(|error| error.within(&node.label)))?;
        body.outputs.iter().map(|&id| self.output(id)).collect()
    }

    fn node(&self, node: &Node) -> Result<()> {
        if trace::is_active() {
            let count = self.traced_nodes.replace(self.traced_nodes.get() + 1);
            ensure!(count < MOST_TRACED_NODES, Unsupported, "a trace would take over {MOST_TRACED_NODES} nodes");
        }
        let name = if node.name.is_empty() { &node.label } else { &node.name };
        let _site = trace::wants_sites().then(|| site::enter(name.as_str().into()));
        let lowering = node.lowering.as_ref().ok_or_else(|| error!(Unsupported, "it cannot run"))?;
        let inputs = node.inputs.iter().map(|input| input.map(|id| self.get(id)).transpose());
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let roundings = self.precision.prepare(node, &mut inputs)?;
        let mut results = lowering(&Call::new(inputs, &Context { walk: self, node }))?;
        self.precision.refuse_promotion(node, &results)?;
        self.precision.round(node, &roundings, &mut results)?;
        let wanted = node.outputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        ensure!(results.len() >= wanted, Value, "it has {} results, not {wanted}", results.len());
        self.driver.check(&results)?;
        if trace::is_active() {
            // A folded value that has failed would otherwise be reported at some later sync.
            results.iter().try_for_each(Value::wait)?;
        }
        let mut values = self.values.borrow_mut();
        node.releases.iter().for_each(|&id| values[id] = None);
        let named = node.outputs.iter().zip(results).filter_map(|(id, result)| id.zip(Some(result)));
        named.for_each(|(id, result)| values[id] = Some(result));
        Ok(())
    }
}

/// What an operator can ask of the graph around its node.
pub(crate) struct Context<'a> {
    walk: &'a Walk<'a>,
    node: &'a Node,
}

impl Context<'_> {
    /// Whether anything uses this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(Option::is_some)
    }

    /// Whether the module is in training mode. Outside a module it is None, and the node decides.
    pub fn training(&self) -> Option<bool> {
        self.walk.driver.training(&self.node.op)
    }

    /// Applies one of the node's subgraphs.
    pub fn run(&self, body: usize, inputs: Vec<Value>) -> Result<Vec<Value>> {
        self.walk.body(&self.node.bodies[body], inputs)
    }

    pub fn declared_inputs(&self, body: usize) -> &[Declared] {
        &self.node.bodies[body].declared_inputs
    }

    pub fn declared_outputs(&self, body: usize) -> &[Declared] {
        &self.node.bodies[body].declared_outputs
    }

    /// Keeps the new value of an input that is a running statistic.
    pub fn update(&self, input: usize, value: &Tensor) -> Result<()> {
        let Some(id) = self.node.inputs[input] else { return Ok(()) };
        self.walk.driver.update(id, &value.astype(self.walk.get(id)?.element()?.dtype()?)?)
    }
}
