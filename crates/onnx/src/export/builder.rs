//! Collects nodes, constants and subgraphs.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use half::{bf16, f16};
use pelton_ir::{DType, Error, Literal, Scalar, Shape, Size, TensorType};

use super::finish::describe;
use super::wire::Wire;
pub(super) use crate::file::proto::AttributeProto as Attribute;
use crate::file::proto::{GraphProto, NodeProto, TensorProto};
use crate::file::tensor::declare;

/// What the exporter knows of a value.
#[derive(Clone)]
pub(super) struct Facts {
    pub name: String,
    pub ty: TensorType,
    /// The value of which this one is only a reshape, if there is one.
    pub unreshaped: Option<usize>,
    /// The number that every element holds, if there is one.
    pub fill: Option<Scalar>,
}

/// The main graph, or a subgraph, which sees the values of those around it.
#[derive(Default)]
pub(super) struct Scope {
    pub nodes: Vec<NodeProto>,
    /// Each size that has been computed, with the value that holds it.
    pub sizes: HashMap<Size, usize>,
}

#[derive(Default)]
pub(super) struct State {
    pub values: Vec<Facts>,
    pub scope: Scope,
    pub outer: Vec<Scope>,
    pub constants: Vec<TensorProto>,
    /// The first error. Lowerings go on after it, which spares each step a `Result`.
    pub error: Option<Error>,
    by_contents: HashMap<(TensorType, Bytes), usize>,
    names: HashSet<String>,
    counts: HashMap<String, usize>,
}

#[derive(Default)]
pub(super) struct Builder(pub RefCell<State>);

impl Builder {
    /// Reserves the name if it is free, and otherwise that name with a number after it.
    pub fn claim(&self, name: &str) -> String {
        let State { names, counts, .. } = &mut *self.0.borrow_mut();
        let mut candidate = name.to_owned();
        while candidate.is_empty() || !names.insert(candidate.clone()) {
            let count = counts.entry(name.into()).or_default();
            *count += 1;
            candidate = format!("{name}_{count}");
        }
        candidate
    }

    pub fn wire(&self, id: usize) -> Wire<'_> {
        Wire { builder: self, id }
    }

    pub fn add(&self, facts: Facts) -> Wire<'_> {
        let values = &mut self.0.borrow_mut().values;
        values.push(facts);
        self.wire(values.len() - 1)
    }

    pub fn named(&self, name: &str, ty: TensorType) -> Wire<'_> {
        self.add(Facts { name: name.into(), ty, unreshaped: None, fill: None })
    }

    pub fn fresh(&self, stem: &str, ty: TensorType) -> Wire<'_> {
        self.named(&self.claim(stem), ty)
    }

    /// Fails the export, and gives a stand-in.
    pub fn refuse(&self, error: Error, ty: TensorType) -> Wire<'_> {
        self.0.borrow_mut().error.get_or_insert(error);
        self.named("", ty)
    }

    /// Stands for an optional input that is left out.
    pub fn omitted(&self) -> Wire<'_> {
        self.named("", TensorType::scalar(DType::Bool))
    }

    /// The node bears the name of its first output.
    pub fn push(&self, op: &str, inputs: &[Wire<'_>], attribute: Vec<Attribute>, outputs: &[Wire<'_>]) {
        let names = |wires: &[Wire<'_>]| wires.iter().map(|wire| wire.name()).collect();
        let (name, input, output) = (Some(outputs[0].name()), names(inputs), names(outputs));
        let node = NodeProto { name, input, output, attribute, ..NodeProto::new(op, &[], "") };
        self.0.borrow_mut().scope.nodes.push(node);
    }

    pub fn node(&self, op: &str, inputs: &[Wire<'_>], attributes: Vec<Attribute>, ty: TensorType) -> Wire<'_> {
        let output = self.fresh(op, ty);
        self.push(op, inputs, attributes, &[output]);
        output
    }

    /// Collects the nodes that `body` writes in a graph of their own. `body` gives that graph's outputs.
    pub fn subgraph<'a>(&'a self, inputs: &[Wire<'a>], body: impl FnOnce() -> Vec<Wire<'a>>) -> GraphProto {
        {
            let State { scope, outer, .. } = &mut *self.0.borrow_mut();
            outer.push(std::mem::take(scope));
        }
        // An output must be a value of the subgraph's own, and none may be there twice.
        let outputs: Vec<_> = body().into_iter().map(|result| result.then("Identity")).collect();
        let describe_all = |wires: &[Wire<'_>]| wires.iter().map(|x| describe(x.name(), &x.ty(), false)).collect();
        let (name, input, output) = (Some(self.claim("body")), describe_all(inputs), describe_all(&outputs));
        let State { scope, outer, .. } = &mut *self.0.borrow_mut();
        let node = std::mem::replace(scope, outer.pop().unwrap_or_default()).nodes;
        GraphProto { name, node, input, output, ..Default::default() }
    }

    /// Folding turns numbers into literals, and patterns must still see them.
    pub fn literal(&self, literal: &Literal) -> Wire<'_> {
        match (literal.ty(), literal.bytes().try_into()) {
            (ty, Ok(bytes)) if *ty == TensorType::scalar(DType::F32) => {
                self.number(f64::from(f32::from_le_bytes(bytes)), DType::F32)
            }
            (ty, _) => self.constant(ty.clone(), literal.bytes().into()),
        }
    }

    /// Equal constants share one initializer.
    fn constant(&self, ty: TensorType, bytes: Vec<u8>) -> Wire<'_> {
        let key = (ty, Bytes::from(bytes));
        if let Some(&id) = self.0.borrow().by_contents.get(&key) {
            return self.wire(id);
        }
        let wire = self.fresh("constant", key.0.clone());
        let tensor = TensorProto { name: Some(wire.name()), ..stored(&key.0, key.1.clone()) };
        let mut state = self.0.borrow_mut();
        state.constants.push(tensor);
        state.by_contents.insert(key, wire.id);
        wire
    }

    pub fn integers(&self, values: impl IntoIterator<Item = i64>) -> Wire<'_> {
        let bytes: Vec<_> = values.into_iter().flat_map(i64::to_le_bytes).collect();
        self.constant(TensorType::new(DType::I64, [bytes.len() / size_of::<i64>()]), bytes)
    }

    pub fn number(&self, value: impl Into<Scalar>, dtype: DType) -> Wire<'_> {
        let value = value.into();
        let wire = match &value {
            Scalar::Size(size) => self.size(size).reshape(Shape::default()).cast(dtype),
            number => self.constant(TensorType::scalar(dtype), bytes_of(number, dtype)),
        };
        self.add(Facts { fill: Some(value), ..wire.facts() })
    }

    pub fn full(&self, value: impl Into<Scalar>, ty: &TensorType) -> Wire<'_> {
        let value = value.into();
        let wire = if ty.rank() == 0 || ty.dtype == DType::BF16 || matches!(value, Scalar::Size(_)) {
            self.number(value.clone(), ty.dtype).expand(&ty.shape)
        } else {
            let one = stored(&TensorType::new(ty.dtype, [1usize]), bytes_of(&value, ty.dtype).into());
            let attributes = vec![Attribute::tensor("value", one)];
            self.node("ConstantOfShape", &[self.sizes(&ty.shape)], attributes, ty.clone())
        };
        self.add(Facts { fill: Some(value), ..wire.facts() })
    }
}

fn stored(ty: &TensorType, bytes: Bytes) -> TensorProto {
    let mut tensor = TensorProto::default();
    declare(ty, &mut tensor);
    TensorProto { raw_data: Some(bytes), ..tensor }
}

fn bytes_of(number: &Scalar, dtype: DType) -> Vec<u8> {
    let (integer, float) = number.whole_and_real().expect("a symbolic size is computed by nodes");
    match dtype {
        DType::Bool => vec![(float != 0.0).into()],
        DType::F16 => f16::from_f32(pelton_ir::rounded_to_odd(float)).to_le_bytes().into(),
        DType::BF16 => bf16::from_f32(pelton_ir::rounded_to_odd(float)).to_le_bytes().into(),
        DType::F32 => (float as f32).to_le_bytes().into(),
        DType::F64 => float.to_le_bytes().into(),
        _ => integer.to_le_bytes()[..dtype.bytes()].into(),
    }
}
