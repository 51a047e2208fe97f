//! Turns operations into nodes of the innermost open graph.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pelton_device::{Array, DeviceHandle, transfer};
use pelton_ir::{Error, GraphBuilder, Literal, NodeKind, Op, Outputs, Result, TensorType, Type, ValueId, error};
use pelton_runtime::site;

use super::copy::Renaming;
use super::{Session, check_active, constants, is_active, with_session};
use crate::autograd::TapePart;
use crate::recognize::Origins;
use crate::slot::Slot;
use crate::tensor::Data;
use crate::{Handle, Tensor, anywhere, watch};

/// What a tensor holds in place of an array during a trace.
pub(crate) struct Traced {
    pub ty: TensorType,
    /// A list, too, travels as a tensor, which has the type of its items.
    is_list: bool,
    pub device: DeviceHandle,
    recorder: u64,
    value: ValueId,
}

/// No recorder has this number.
const NO_RECORDER: u64 = u64::MAX;

impl Traced {
    /// A type and a device without a value, for a view that must be taken again before it is used.
    pub fn outdated(like: &Tensor) -> Arc<Self> {
        let (ty, device, value) = (like.ty().clone(), like.device().clone(), ValueId::default());
        Arc::new(Self { ty, is_list: false, device, recorder: NO_RECORDER, value })
    }

    #[inline]
    pub fn is_outdated(&self) -> bool {
        self.recorder == NO_RECORDER
    }

    pub fn key(&self) -> (u64, ValueId) {
        (self.recorder, self.value)
    }

    /// The graph has no node for a copy: the partitioner adds those that the nodes' devices call for.
    pub fn on(&self, device: &DeviceHandle) -> Arc<Self> {
        Arc::new(Self { ty: self.ty.clone(), device: device.clone(), ..*self })
    }

    pub(super) fn graph_type(&self) -> Type {
        if self.is_list { Type::List(self.ty.clone()) } else { self.ty.clone().into() }
    }

    pub fn has_no_value(&self) -> Error {
        if !is_active() {
            return self.has_escaped();
        }
        error!(
            Runtime,
            "Python cannot read this {}, which has no value while a function is being traced; use pt.cond or \
             pt.where to choose, pt.while_loop to repeat, or pt.host_callback to look at it when the program runs",
            self.ty
        )
        .called_at(site::current())
    }

    fn has_escaped(&self) -> Error {
        error!(
            Runtime,
            "this {} escaped from a trace and has no value; return it from the compiled function (or the branch, or the \
             loop's body), keep it in an attribute of a Module, or copy_ it into a tensor",
            self.ty
        )
    }
}

#[derive(Default)]
pub(super) struct Recorder {
    pub id: u64,
    /// When the recorder was made, by the clock in `watch`.
    pub began: u64,
    pub builder: GraphBuilder,
    /// The device of each node so far.
    pub devices: Vec<DeviceHandle>,
    /// The stage that each node was marked with.
    pub marks: Vec<Option<usize>>,
    /// The constants, by the address of their array. Holding each array keeps its address from being used again.
    constants: HashMap<usize, (ValueId, Arc<Array>)>,
    /// Values of enclosing graphs, each with the input that it became here.
    pub captures: Vec<(Arc<Traced>, ValueId)>,
    captured: HashMap<(u64, ValueId), ValueId>,
    /// For each closed recorder whose nodes were repeated here, what became of its values.
    pub repeated: HashMap<u64, Renaming>,
    pub tape: TapePart,
    /// A formula lies within one graph, so that recognising it moves no work into a loop.
    pub origins: Origins,
    /// Older slots whose gradient a region has used, each with the one that it had before.
    pub grads: Vec<(Arc<Slot>, Option<Handle>)>,
}

impl Recorder {
    pub fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), began: watch::tick(), ..Self::default() }
    }

    pub fn input(&mut self, ty: TensorType, device: &DeviceHandle) -> Tensor {
        let value = self.builder.input(ty);
        self.tensor(value, device)
    }

    pub fn tensor(&self, value: ValueId, device: &DeviceHandle) -> Tensor {
        Data::Traced(self.traced(value, device)).into()
    }

    fn traced(&self, value: ValueId, device: &DeviceHandle) -> Arc<Traced> {
        let (Type::Tensor(ty) | Type::List(ty)) = self.builder.type_of(value).clone();
        let is_list = matches!(self.builder.type_of(value), Type::List(_));
        Arc::new(Traced { ty, is_list, device: device.clone(), recorder: self.id, value })
    }
}

impl Session {
    pub fn innermost(&mut self) -> &mut Recorder {
        self.recorders.last_mut().expect("the graph itself stays open")
    }

    /// The open graph that has this value, and what it is there.
    fn locate(&self, traced: &Traced) -> Result<(&Recorder, ValueId)> {
        for recorder in self.recorders.iter().rev() {
            if recorder.id == traced.recorder {
                return Ok((recorder, traced.value));
            }
            if let Some(renaming) = recorder.repeated.get(&traced.recorder) {
                let remedy = "call it outside the cond or while_loop";
                let lost = || error!(Unsupported, "a gradient would have to call a host callback again; {remedy}");
                return Ok((recorder, *renaming.get(&traced.value).ok_or_else(lost)?));
            }
        }
        Err(traced.has_escaped())
    }

    pub fn capture(&mut self, traced: &Traced) -> Result<ValueId> {
        let (owner, value) = self.locate(traced)?;
        if self.recorders.last().is_some_and(|innermost| innermost.id == owner.id) {
            return Ok(value);
        }
        let outer = owner.traced(value, &traced.device);
        let Recorder { builder, captures, captured, .. } = self.innermost();
        Ok(*captured.entry(outer.key()).or_insert_with(|| {
            let input = builder.input(outer.graph_type());
            captures.push((outer, input));
            input
        }))
    }
}

/// The tensor as a value of the innermost graph. An array was made during the trace, and is a constant.
pub(super) fn value_of(tensor: &Tensor) -> Result<ValueId> {
    let array = match &tensor.data {
        Data::Traced(traced) => return with_session(|session| session.capture(traced)),
        Data::Array(array) => array,
    };
    if let Some(input) = constants::as_input(array) {
        return value_of(&input);
    }
    let address = Arc::as_ptr(array).addr();
    if let Some(value) = with_session(|session| Some(session.innermost().constants.get(&address)?.0)) {
        return Ok(value);
    }
    let mut bytes = transfer::zeroed(tensor.ty().known_bytes())?;
    tensor.read_into(&mut bytes)?;
    let constant = NodeKind::Op(Op::Constant(Literal::new(tensor.ty().clone(), bytes)?));
    with_session(|session| {
        let value = session.innermost().builder.push(constant, &[])?[0];
        session.innermost().constants.insert(address, (value, array.clone()));
        Ok(value)
    })
}

pub(crate) fn push(kind: NodeKind, inputs: &[&Tensor], device: &DeviceHandle) -> Result<Outputs<Tensor>> {
    let inputs = inputs.iter().map(|input| value_of(input)).collect::<Result<Vec<_>>>()?;
    let site = site::current();
    with_session(|session| {
        if session.main.as_ref().is_none_or(|main| main.is_host() && (main.is_anywhere() || !device.is_host())) {
            session.main = Some(device.clone());
        }
        let (stage, recorder) = (session.stage, session.innermost());
        let outputs = recorder.builder.push(kind, &inputs)?;
        recorder.builder.credit(site.as_ref());
        recorder.devices.resize(recorder.builder.nodes().len(), device.clone());
        recorder.marks.resize(recorder.builder.nodes().len(), stage);
        Ok(outputs.into_iter().map(|value| recorder.tensor(value, device)).collect())
    })
}

/// Lends out the innermost graph's origins, so that `work` is free to read arrays.
pub(crate) fn with_origins<R>(work: impl FnOnce(&mut Origins) -> R) -> R {
    let mut origins = with_session(|session| std::mem::take(&mut session.innermost().origins));
    let result = work(&mut origins);
    with_session(|session| session.innermost().origins = origins);
    result
}

/// Makes the program call the host's function with this number. Its results carry no gradient, and are on
/// the first argument's device.
pub fn callback(function: usize, arguments: &[&Tensor], results: Vec<TensorType>) -> Result<Vec<Tensor>> {
    check_active("a callback node")?;
    let device = arguments.iter().map(|it| it.device()).find(|device| !device.is_anywhere()).unwrap_or(anywhere()?);
    Ok(push(NodeKind::Callback { function, results }, arguments, device)?.into_vec())
}
