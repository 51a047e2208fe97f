//! An executable that is split into the stages of a pipeline. Several calls, here called *items*, can be in different
//! stages at once.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_compiler::{Piece, Staging};
use pelton_device::{Host, Load, ProgramLaunch};
use pelton_ir::{Bindings, Graph, Node, NodeKind, Result, Symbol, TensorType, Type, ValueId, ensure, error};
use pelton_tensor::autograd::{self, Options};
use pelton_tensor::boundary::{GradChange, Mismatch};
use pelton_tensor::trace::TracedGraph;
use pelton_tensor::{Handle, Tensor, side_thread};

use crate::backward::BackwardPass;
use crate::compiled::{Compiled, Target};
use crate::{Call, Executable};

/// An estimate of time assumes that a loop takes this many steps, since the true number is not known.
const STEPS_OF_A_LOOP: f64 = 16.0;
/// The estimated speed of passing a value between stages. The cost is mostly that of cache misses and a lost fusion.
const PASSED_BYTES_PER_NANOSECOND: f64 = 64.0;

pub struct Staged {
    executable: Arc<Executable>,
    forward: Vec<Stage>,
    /// The parts of the backward pass, if there is one, in the order in which they run: the last stage's part is first.
    backward: Vec<Stage>,
    /// For each write of the executable, the stage that makes it.
    write_stages: Vec<usize>,
}

struct Stage {
    compiled: Compiled,
    inputs: Vec<ValueId>,
    outputs: Vec<ValueId>,
    /// The sizes that the stage measures from data, each with the value that holds it.
    measures: Vec<(Symbol, ValueId)>,
    /// The inputs that no later stage reads, and that can therefore be freed.
    spent: Vec<ValueId>,
}

/// One call on its way through the stages, with its own values and sizes.
pub struct Item {
    handles: Vec<Handle>,
    /// The values that the handles held when the item began.
    ports: Vec<Tensor>,
    bindings: Bindings,
    host: Arc<dyn Host + Send>,
    values: HashMap<ValueId, Tensor>,
}

impl Executable {
    /// Gives one more than the highest stage that the trace has marked, or 0 if it has marked none.
    pub fn marked_stages(&self) -> usize {
        self.stages.iter().flatten().max().map_or(0, |last| last + 1)
    }

    /// Gives, for each write, its port and the graph's values that hold the old and the new elements.
    fn writes(&self) -> impl Iterator<Item = (usize, Option<ValueId>, ValueId)> {
        let writes = self.boundary.writes.iter().zip(&self.graph().outputs()[self.boundary.fallbacks.len()..]);
        writes.map(|((write, old), &new)| (write.port(), old.map(|old| self.graph().inputs()[old]), new))
    }

    fn residuals(&self) -> &[ValueId] {
        &self.graph().outputs()[self.boundary.visible_outputs()..]
    }
}

impl Staged {
    /// Splits by the trace's marks if it has any, and otherwise by the estimated cost at the sizes of `example`.
    pub fn new(executable: Arc<Executable>, count: usize, example: &Call<'_>) -> Result<Self> {
        let ports = &executable.interface().ports;
        let uses_grads = ports.iter().any(|port| port.grad_change != GradChange::None || port.has_grad == Some(true));
        ensure!(
            !uses_grads,
            Unsupported,
            "a function that calls backward() or uses .grad cannot be split; use train_step"
        );
        ensure!(!executable.has_collectives(), Unsupported, "a function with collectives cannot be split");
        let graph = executable.graph();
        let mut staging = match executable.marked_stages() {
            0 => {
                let inputs = executable.inputs(example, &HashMap::new())?;
                let sizes = inputs.map_err(|mismatch| error!(Value, "{}", mismatch.reason))?.bindings;
                let passing = |value| typical(graph, value, &sizes).known_bytes() as f64 / PASSED_BYTES_PER_NANOSECOND;
                Staging::by_cost(graph, count, &|at| duration(graph, &graph.nodes()[at], &sizes), &passing)
            }
            _ => Staging::by_marks(graph, &executable.stages, count)?,
        };
        let updates: Vec<_> = executable.writes().filter_map(|(_, old, new)| Some((old?, new))).collect();
        staging.settle(&updates);
        let write_stages = executable.writes().map(|(.., new)| staging.stage_of(new)).collect();
        let forward = stages(&executable.forward, &staging, count)?;
        let backward = match &executable.backward {
            None => Vec::new(),
            Some(backward) => {
                let compiled = &backward.as_ref().map_err(Clone::clone)?.compiled;
                // The backward pass gets each residual in the stage that last used it, and the gradients of the
                // results from its start.
                let last_use = |&value| staging.readers(value).fold(staging.stage_of(value), usize::max);
                let floors: Vec<_> = executable.residuals().iter().map(|value| count - 1 - last_use(value)).collect();
                let mut staging = Staging::by_inputs(&compiled.graph, &floors);
                staging.settle(&[]);
                stages(compiled, &staging, count)?
            }
        };
        Ok(Self { executable, forward, backward, write_stages })
    }

    pub fn begin(&self, call: Call<'_>) -> Result<Result<Item, Mismatch>> {
        let executable = &self.executable;
        let handles = executable.boundary.with_bases(call.handles).into_owned();
        let inputs = match executable.inputs(&call, &executable.boundary.copies_of_shared(&handles)?)? {
            Ok(inputs) => inputs,
            Err(mismatch) => return Ok(Err(mismatch)),
        };
        executable.boundary.check_writes(&handles)?;
        let steady = self.sources().filter(|&(_, port)| !executable.interface().ports[port].is_written);
        let values = steady.map(|(input, port)| (input, inputs.values[port].detach())).collect();
        let (ports, bindings) = (inputs.values, inputs.bindings);
        Ok(Ok(Item { handles, ports, bindings, host: call.host, values }))
    }

    /// Gives each input of the graph, with the number of its port.
    fn sources(&self) -> impl Iterator<Item = (ValueId, usize)> {
        let ports = self.executable.interface().sources.iter().map(|source| source.port());
        self.executable.graph().inputs().iter().copied().zip(ports)
    }

    /// Runs a stage to its end. Items must come to it in order, after they have passed the earlier ones.
    pub fn forward(&self, stage: usize, item: &mut Item) -> Result<()> {
        let writes = || self.executable.writes().zip(&self.write_stages).filter(|(_, at)| **at == stage);
        for ((port, old, _), _) in writes() {
            item.values.extend(old.map(|old| (old, item.handles[port].get().detach())));
        }
        self.forward[stage].run(item)?;
        for ((port, _, new), _) in writes() {
            let (handle, new) = (&item.handles[port], item.value(new)?);
            handle.off_tape().assign(new)?;
        }
        Ok(())
    }

    /// Gives the results once the last stage has run, each with whether [`Self::seed`] has a use for its gradient.
    pub fn results(&self, item: &Item) -> Result<Vec<(Tensor, bool)>> {
        let is_tracked = |at| self.executable.boundary.differentiable.contains(&at);
        let results = self.executable.graph().outputs()[..self.executable.boundary.fallbacks.len()].iter().enumerate();
        results.map(|(at, &output)| Ok((item.value(output)?.clone(), is_tracked(at)))).collect()
    }

    /// Prepares the item for the backward pass, with the gradient of each result that has one.
    pub fn seed(&self, item: &mut Item, grads: &[Option<Tensor>]) -> Result<()> {
        let Some(graph) = self.backward_graph() else { return Ok(()) };
        let seed = |&at: &usize| {
            let output = item.value(self.executable.graph().outputs()[at])?;
            grads.get(at).cloned().flatten().map_or_else(|| output.full_beside(output.ty().clone(), 0), Ok)
        };
        let residuals = self.executable.residuals().iter().map(|&residual| item.value(residual).cloned());
        let inputs =
            residuals.chain(self.executable.boundary.differentiable.iter().map(seed)).collect::<Result<Vec<_>>>()?;
        item.values = graph.compiled.graph.inputs().iter().copied().zip(inputs).collect();
        Ok(())
    }

    /// Runs a stage's part of the backward pass, and adds the gradients that it completes to their tensors' `.grad`.
    pub fn backward(&self, stage: usize, item: &mut Item) -> Result<()> {
        let (Some(graph), Some(part)) = (self.backward_graph(), self.backward.iter().rev().nth(stage)) else {
            return Ok(());
        };
        part.run(item)?;
        let tracked =
            item.ports.iter().filter(|port| port.requires_grad()).zip(&graph.gives).filter(|(_, gives)| **gives);
        let outputs = graph.compiled.graph.outputs();
        let mut roots = Vec::new();
        for ((port, _), output) in tracked.zip(outputs) {
            if part.outputs.contains(output) || (stage == 0 && graph.compiled.graph.inputs().contains(output)) {
                roots.push((port.clone(), Some(item.value(*output)?.to_device(port.device())?)));
            }
        }
        autograd::backward(&roots, Options { retain_graph: true, create_graph: false })
    }

    fn backward_graph(&self) -> Option<&BackwardPass> {
        self.executable.backward.as_ref()?.as_deref().ok()
    }

    /// Gives each stage's graph as text.
    pub fn texts(&self) -> Vec<String> {
        self.forward.iter().map(|stage| stage.compiled.graph.to_string()).collect()
    }
}

impl Item {
    fn value(&self, value: ValueId) -> Result<&Tensor> {
        self.values.get(&value).ok_or_else(|| error!(Runtime, "an item has come to a stage out of turn"))
    }
}

impl Stage {
    fn run(&self, item: &mut Item) -> Result<()> {
        if self.compiled.graph.nodes().is_empty() {
            return Ok(());
        }
        let operands =
            self.inputs.iter().map(|&input| item.value(input)?.array().cloned()).collect::<Result<Vec<_>>>()?;
        self.spent.iter().for_each(|value| drop(item.values.remove(value)));
        let main = side_thread::device().unwrap_or_else(|| self.compiled.main.clone());
        let inputs = operands.iter().map(|operand| operand.device().clone()).collect();
        let target = Target { inputs, outputs: vec![main.clone(); self.outputs.len()], main };
        let bound = self.compiled.bind_to_run(&target, &item.bindings)?;
        let (device, places, results) = (&target.main, &target.outputs[..], &bound.results[..]);
        let (program, host, fallbacks) = (bound.program.clone(), item.host.clone(), vec![None; results.len()]);
        let run = ProgramLaunch { device, program, host, operands, results, places, fallbacks };
        let (outputs, token) = run.start(device.stream().ticket()?, |_| {})?;
        token.wait()?;
        item.values.extend(self.outputs.iter().copied().zip(outputs.into_iter().map(Tensor::from)));
        for (symbol, count) in &self.measures {
            item.bindings.insert(symbol.clone(), item.value(*count)?.item()?);
        }
        Ok(())
    }
}

fn stages(whole: &Compiled, staging: &Staging<'_>, count: usize) -> Result<Vec<Stage>> {
    let graph = &*whole.graph;
    let stage = |stage: usize| {
        let nodes = staging.nodes(stage);
        let measure = |&at: &usize| match &graph.nodes()[at] {
            Node { kind: NodeKind::Measure(symbol), inputs, .. } => Some((symbol.clone(), inputs[0])),
            _ => None,
        };
        let measures: Vec<_> = nodes.iter().filter_map(measure).collect();
        let is_count = |value| measures.iter().any(|&(_, count)| count == value);
        let Piece { graph: piece, inputs, outputs } = Piece::of(graph, staging.uses(), &nodes, &is_count)?;
        let is_spent = |&value: &ValueId| {
            !staging.uses().is_output(value) && !is_count(value) && staging.readers(value).all(|reader| reader <= stage)
        };
        let node_devices = nodes.iter().map(|&at| whole.node_devices[at].clone()).collect();
        let compiled = Compiled::new(TracedGraph { graph: piece, main: whole.main.clone(), node_devices });
        let spent = inputs.iter().copied().filter(is_spent).collect();
        Ok(Stage { compiled, inputs, outputs, measures, spent })
    };
    (0..count).map(stage).collect()
}

fn typical(graph: &Graph, value: ValueId, sizes: &Bindings) -> TensorType {
    let (Type::Tensor(ty) | Type::List(ty)) = graph.type_of(value);
    ty.bind(sizes)
}

/// Estimates the time that a node takes, in nanoseconds.
fn duration(graph: &Graph, node: &Node, sizes: &Bindings) -> f64 {
    let types = |values: &[ValueId]| values.iter().map(|&value| typical(graph, value, sizes)).collect::<Vec<_>>();
    let regions =
        node.kind.regions().flat_map(|region| region.nodes().iter().map(|node| duration(region, node, sizes)));
    match &node.kind {
        NodeKind::Op(op) => {
            let operands = types(&node.inputs);
            Load::of(op, &operands.iter().collect::<Vec<_>>(), &types(&node.outputs)).nanoseconds as f64 + 1.0
        }
        NodeKind::Loop { .. } => STEPS_OF_A_LOOP * regions.sum::<f64>(),
        _ => regions.sum::<f64>() / 2.0,
    }
}
