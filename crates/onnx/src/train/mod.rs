//! A model whose float tensors are in handles, and so can be trained.

mod branches;
mod contents;
mod head;
mod names;
mod roles;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use pelton_ir::{Result, ensure};
use pelton_tensor::{Handle, Tensor, trace};

pub use self::branches::QuantizedLayer;
pub use self::roles::Role;
use self::roles::{Readers, Use};
use crate::file::{Replacement, Saved};
use crate::graph::{Driver, Id, Model, walk, walk_part};
use crate::value::Value;

/// One of a file's float tensors.
#[derive(Clone)]
pub struct Weight {
    /// No other weight of the model has this name.
    pub name: String,
    /// What its module would call it, if it is a parameter whose name an exporter has made up. It is unique too.
    pub module_name: Option<String>,
    pub value: Tensor,
    pub role: Role,
    /// The names of the nodes that use it, and of those that only hand it on.
    pub nodes: Vec<String>,
    /// If it is the matrix of a product or the filters of a convolution, whether its first axis is taken for the outputs'.
    pub has_outputs_first: Option<bool>,
    /// Its position among the model's constants, unless only a branch that has been ruled out reads it.
    constant: Option<usize>,
    site: usize,
    /// Whether more than one node reads it.
    is_shared: bool,
}

/// What a weight is now. With an adapter, it stands for `handle + left @ right`.
pub struct Current {
    pub handle: Handle,
    pub adapter: Option<[Tensor; 2]>,
    /// Whether to build its present value into a trace. Passes can then see it, as they must an exponent of 2.
    pub is_fixed: bool,
}

/// The present value of a small tensor that does not train. Neither a trace nor a checkpoint sees this look.
pub fn fixed_value(handle: &Handle) -> Option<Tensor> {
    const MOST_ELEMENTS: usize = 16;
    let value = trace::outside(|| handle.peek(Tensor::clone));
    (!value.is_traced() && !value.requires_grad() && value.ty().known_elements() <= MOST_ELEMENTS).then_some(value)
}

/// Says which nodes are in training mode during a forward pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Evaluation,
    Training,
    /// Each Dropout follows its own `training_mode` input, as in ONNX Runtime. All other nodes train.
    TrainingWithOwnDropout,
}

pub struct Trainable {
    model: Arc<Model>,
    weights: Vec<Weight>,
}

impl Trainable {
    pub fn new(model: Arc<Model>) -> Result<Self> {
        let (readers, mut weights, mut names) = (Readers::new(&model), Vec::new(), HashSet::new());
        for (position, constant) in model.constants.iter().enumerate() {
            let (Value::Tensor(value), Some(site)) = (&constant.value, constant.site) else { continue };
            if !value.dtype().is_float() {
                continue;
            }
            // Subgraphs may each have a tensor of one name.
            let mut name = constant.name.clone();
            while name.is_empty() || !names.insert(name.clone()) {
                name = format!("{name}#{position}");
            }
            let reached = readers.reached(constant.id);
            let factor = reached.iter().find(|end| end.how == Use::Factor && end.is_whole && value.rank() >= 2);
            weights.push(Weight {
                name,
                module_name: None,
                value: value.clone(),
                role: trace::outside(|| readers.role(constant, value))?,
                nodes: reached.iter().map(|end| end.node.name.clone()).filter(|name| !name.is_empty()).collect(),
                has_outputs_first: factor.map(|end| end.input == 0 || end.node.op != "MatMul" || value.rank() > 2),
                constant: Some(position),
                site,
                is_shared: reached.len() > 1,
            });
        }
        names::name_by_modules(model.file.graph(), &mut weights);
        Ok(Self { model, weights })
    }

    pub fn weights(&self) -> &[Weight] {
        &self.weights
    }

    /// For runs in which the input `name` is `holds`: each If on it has given way to one branch, whose head can then be
    /// cut off. The weights are the same, and in the same order.
    pub fn assuming(&self, name: &str, holds: bool) -> Result<Self> {
        let model = trace::outside(|| self.model.assuming(name, holds))?;
        let by_site: HashMap<_, _> = model.constants.iter().map(|constant| constant.site).zip(0..).collect();
        let moved = |weight: &Weight| Weight { constant: by_site.get(&Some(weight.site)).copied(), ..weight.clone() };
        Ok(Self { weights: self.weights.iter().map(moved).collect(), model: Arc::new(model) })
    }

    /// For each weight, whether a node reads it.
    pub fn are_read(&self) -> Vec<bool> {
        self.weights.iter().map(|weight| weight.constant.is_some()).collect()
    }

    fn values(&self, current: &[Current]) -> Result<Vec<Value>> {
        ensure!(
            current.len() == self.weights.len(),
            Value,
            "needs {} weights, not {}",
            self.weights.len(),
            current.len()
        );
        let value = |(weight, Current { handle, adapter, is_fixed }): (&Weight, &Current)| {
            let base = is_fixed.then(|| fixed_value(handle)).flatten().unwrap_or_else(|| handle.get());
            let (name, shape, stored) = (&weight.name, base.shape(), weight.value.shape());
            ensure!(shape == stored, Value, "the weight {name:?} has shape {shape}, but the graph needs {stored}");
            let Some([left, right]) = adapter.clone() else { return Ok(base.into()) };
            Ok(Value::Adapted { base, left, right })
        };
        self.weights.iter().zip(current).map(value).collect()
    }

    /// `feed` has an entry for each of the model's inputs, and `current` for each weight.
    pub fn forward(&self, feed: Vec<Option<Value>>, current: &[Current], phase: Phase) -> Result<Vec<Value>> {
        self.model.check_feed(&feed)?;
        walk(&self.model, self.constants(current)?, feed, &ForwardPass { trainable: self, current, phase })
    }

    /// As [`Self::forward`], but the output at this position is the input of its head, and not its result.
    pub fn forward_to_head(
        &self,
        output: usize,
        feed: Vec<Option<Value>>,
        current: &[Current],
        phase: Phase,
    ) -> Result<Vec<Value>> {
        self.model.check_feed(&feed)?;
        let mut wanted = self.model.body.outputs.clone();
        wanted[output] = head::input_of_head(&self.model, self.output(output)?);
        walk_part(
            &self.model,
            self.constants(current)?,
            (feed, None),
            &wanted,
            &ForwardPass { trainable: self, current, phase },
        )
    }

    /// The output at this position, from any of the rows that [`Self::forward_to_head`] has given in its place.
    pub fn head(&self, output: usize, rows: Value, current: &[Current], phase: Phase) -> Result<Value> {
        let (output, driver) = (self.output(output)?, ForwardPass { trainable: self, current, phase });
        let given = (Vec::new(), Some((head::input_of_head(&self.model, output), rows)));
        Ok(walk_part(&self.model, self.constants(current)?, given, &[output], &driver)?.remove(0))
    }

    fn output(&self, position: usize) -> Result<Id> {
        self.model
            .body
            .outputs
            .get(position)
            .copied()
            .ok_or_else(|| pelton_ir::error!(Index, "there is no output {position}"))
    }

    fn constants(&self, current: &[Current]) -> Result<Vec<Value>> {
        let mut constants: Vec<_> = self.model.constants.iter().map(|constant| constant.value.clone()).collect();
        for (weight, value) in self.weights.iter().zip(self.values(current)?) {
            if let Some(position) = weight.constant {
                constants[position] = value;
            }
        }
        Ok(constants)
    }

    /// The file with these weights, each in the dtype that it had. See [`crate::File::saved`] for the rest.
    pub fn saved(&self, current: &[Current], name: &str, external: Option<bool>) -> Result<Saved> {
        let mut changed = HashMap::new();
        for (weight, value) in self.weights.iter().zip(self.values(current)?) {
            let (base, adapter) = match value {
                Value::Adapted { base, left, right } => (base, Some([left, right])),
                value => (value.tensor()?, None),
            };
            let (name, dtype) = (weight.name.clone(), weight.value.dtype());
            changed.insert(weight.site, Replacement { name, base: base.detach(), adapter, dtype });
        }
        self.model.file.saved_with(changed, name, external)
    }
}

struct ForwardPass<'a> {
    trainable: &'a Trainable,
    current: &'a [Current],
    phase: Phase,
}

impl Driver for ForwardPass<'_> {
    fn training(&self, op: &str) -> Option<bool> {
        (self.phase != Phase::TrainingWithOwnDropout || op != "Dropout").then_some(self.phase != Phase::Evaluation)
    }

    fn update(&self, constant: Id, value: &Tensor) -> Result<()> {
        let Trainable { model, weights } = self.trainable;
        let is_it = |weight: &Weight| weight.constant.is_some_and(|position| model.constants[position].id == constant);
        let found = weights.iter().zip(self.current).find(|(weight, _)| is_it(weight));
        let own = found.filter(|(weight, _)| !weight.is_shared).ok_or_else(|| {
            pelton_ir::error!(Unsupported, "its running statistics are computed or shared with other nodes, and so cannot be updated; train it in eval() mode")
        })?;
        own.1.handle.off_tape().assign(value)
    }
}
