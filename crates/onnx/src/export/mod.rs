//! From a traced function to a model of standard operators, apart from MatMulNBits for a quantized product.
//!
//! Each node of the graph, as it was traced, becomes a few ONNX nodes. A lowering may write nodes that nothing turns
//! out to need, since those are pruned at the end.

mod builder;
mod control;
mod elementwise;
mod finish;
mod guards;
mod indexing;
mod layers;
mod movement;
mod patterns;
mod reduction;
mod sizes;
mod walk;
mod windows;
mod wire;

use std::collections::HashMap;

use pelton_compiler::{everywhere, remove_dead_code};
use pelton_ir::{DType, Graph, NodeKind, Op, Result, Symbol, TensorType, bail, ensure};
use pelton_jit::{Executable, GradChange, Source};
use pelton_tensor::Tensor;
use pelton_tensor::trace::{Guard, Relation};

use self::builder::Builder;
use crate::file::proto::{GraphProto, ModelProto, OperatorSetId, TensorProto};
use crate::file::{Replacement, Saved, order};

/// The first opset with the bitwise operators, and its IR version. ONNX Runtime has had both since 1.14.
const OPSET: i64 = 18;
const IR_VERSION: i64 = 8;

/// What an input of the model is to the executable.
pub enum Input {
    /// The port at this position.
    Tensor(usize),
    /// A dynamic integer argument, which the model takes as one int64.
    Integer(Symbol),
}

pub struct Export<'a> {
    pub executable: &'a Executable,
    /// For each port a name and, unless it is an input, its value. A name that is taken gets a suffix.
    pub ports: Vec<(String, Option<Tensor>)>,
    pub inputs: Vec<(String, Input)>,
    /// The names of the executable's results.
    pub outputs: Vec<String>,
}

impl Export<'_> {
    /// See [`crate::File::saved`] for `name` and `external`.
    pub fn saved(&self, name: &str, external: Option<bool>) -> Result<Saved> {
        self.check()?;
        let (graph, weights) = self.graph()?;
        let mut model = ModelProto {
            ir_version: Some(IR_VERSION),
            producer_name: Some("pelton".into()),
            producer_version: Some(env!("CARGO_PKG_VERSION").into()),
            opset_import: vec![OperatorSetId { domain: Some(String::new()), version: Some(OPSET) }],
            graph: Some(graph),
            ..Default::default()
        };
        model.import_extensions();
        Saved::new(model, weights, Default::default(), name, external)
    }

    /// Whether the function draws random numbers. Each runtime will draw its own.
    pub fn is_random(&self) -> bool {
        draws(self.executable.graph())
    }

    /// The conditions on the sizes that a user would not expect the model to have.
    pub fn restrictions(&self) -> Vec<String> {
        let guards = self.executable.interface().guards.iter();
        guards.filter(|guard| guards::leaves_gaps(guard)).map(ToString::to_string).collect()
    }

    fn check(&self) -> Result<()> {
        let interface = self.executable.interface();
        let fits = self.ports.len() == interface.ports.len() && self.outputs.len() <= interface.fallbacks.len();
        ensure!(fits && !self.outputs.is_empty(), Value, "the names do not suit the executable");
        ensure!(
            !self.executable.graph().has_effects(),
            Unsupported,
            "the function has a host callback, which an ONNX model cannot hold"
        );
        let stream = self.is_random().then(|| TensorType::new(DType::U64, [2usize]));
        for (port, (name, _)) in interface.ports.iter().zip(&self.ports) {
            ensure!(
                port.grad_change == GradChange::None && port.has_grad != Some(true),
                Unsupported,
                "the function uses the .grad of {name:?}, but an ONNX model has no state; return pt.grad's results instead"
            );
            ensure!(
                !port.is_written || stream.as_ref() == Some(&port.ty),
                Unsupported,
                "the function changes {name:?}, but an ONNX model has no state; call eval() on the module, or take the \
                 tensor as an argument and return its new value"
            );
        }
        interface.guards.iter().try_for_each(guards::refuse_if_pinned)
    }

    /// The graph, and the values of its initializers by their positions.
    fn graph(&self) -> Result<(GraphProto, HashMap<usize, Replacement>)> {
        let (interface, graph) = (self.executable.interface(), everywhere(self.executable.graph(), &remove_dead_code)?);
        let builder = Builder::default();
        for name in self.inputs.iter().map(|(name, _)| name).chain(&self.outputs) {
            let is_free = !name.is_empty() && builder.claim(name) == *name;
            ensure!(is_free, Value, "each input and output needs a name of its own, which {name:?} is not");
        }
        let (mut by_port, mut weights) = (HashMap::new(), HashMap::new());
        for (position, (name, value)) in self.ports.iter().enumerate() {
            if let Some(value) = value {
                let name = builder.claim(name);
                by_port.insert(position, builder.named(&name, value.ty().clone()));
                weights.insert(name, value);
            }
        }
        let (mut inputs, mut integers) = (Vec::new(), Vec::new());
        for (name, input) in &self.inputs {
            inputs.push(match input {
                Input::Tensor(position) => {
                    let Some(port) = interface.ports.get(*position) else { bail!(Value, "{name:?} is no argument") };
                    let wire = builder.named(name, port.ty.clone());
                    builder.read_sizes(wire);
                    by_port.insert(*position, wire);
                    wire
                }
                Input::Integer(symbol) => {
                    let wire = builder.named(name, TensorType::scalar(DType::I64));
                    builder.measure(symbol, wire);
                    integers.push(Guard { size: symbol.clone().into(), relation: Relation::NotNegative });
                    wire
                }
            });
        }
        let operand = |source: &Source| match source {
            Source::Value(position) if by_port.contains_key(position) => Ok(by_port[position]),
            _ => bail!(Value, "a tensor of the function is neither an input nor a weight"),
        };
        let operands = interface.sources.iter().map(operand).collect::<Result<Vec<_>>>()?;

        let mut results = walk::graph(&builder, &graph, &operands);
        results[0] = guards::enforce(results[0], &interface.guards, &integers);
        let outputs: Vec<_> = self.outputs.iter().cloned().zip(results).collect();
        let mut proto = builder.finish(&inputs, &outputs)?;
        // The weights that some node reads are stored in the order of the ports, which is that of their first use.
        let (used, mut values) = (order::sort_nodes(&mut proto.node)?, HashMap::new());
        for position in 0..self.ports.len() {
            let name = by_port.get(&position).map(|wire| wire.name()).filter(|name| used.contains(name));
            if let Some((name, value)) = name.and_then(|name| weights.remove_entry(&name)) {
                values.insert(proto.initializer.len(), Replacement::of(value));
                proto.initializer.push(TensorProto { name: Some(name), ..Default::default() });
            }
        }
        Ok((proto, values))
    }
}

fn draws(graph: &Graph) -> bool {
    let is_random = |kind: &NodeKind| matches!(kind, NodeKind::Op(Op::Random { .. }));
    graph.nodes().iter().any(|node| is_random(&node.kind) || node.kind.regions().any(|region| draws(region)))
}
