//! The backend of a program that is divided among devices. Its kernels are segments, constants and copies.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use pelton_device::{BoundProgram, Buffer, Device, Host, Program, Value, transfer};
use pelton_ir::{Bindings, GraphBuilder, NodeKind, Op, Result, Size, Symbol, TensorType, ensure};
use pelton_runtime::sync::lock;

use super::plan::Planner;
use super::{Member, Report, Team};
use crate::{Backend, Binding, Frame, Instruction, Item, Sizes};

/// How many sets of sizes a segment stays bound for.
const MOST_BINDINGS: usize = 32;

pub(super) struct Divided;

pub(super) enum Kernel {
    Segment(Segment),
    Constant(Value),
    /// A copy from the device `from`. The latest copy of an input or a constant is kept, so that weights move once.
    Copy {
        from: usize,
        latest: Option<Mutex<Option<Replica>>>,
    },
}

/// A source and its copy. The weak reference also keeps the source from being donated and overwritten.
type Replica = (Weak<dyn Buffer>, Arc<dyn Buffer>);

pub(super) struct Segment {
    pub program: Arc<dyn Program>,
    /// The symbols that the segment uses. A change of any other costs it no new binding.
    pub symbols: BTreeSet<Symbol>,
    pub recent: Mutex<VecDeque<(Bindings, Arc<dyn BoundProgram>)>>,
}

/// The device of an instruction.
pub(super) struct Place {
    team: Arc<Team>,
    device: usize,
    /// If the instruction stacks a list: the type of its latest result, and the program that made that.
    stacker: Mutex<Option<(TensorType, Arc<Binding<Divided>>)>>,
}

impl Place {
    pub fn new(team: &Arc<Team>, device: usize) -> Self {
        Self { team: team.clone(), device, stacker: Mutex::default() }
    }

    pub fn member(&self) -> &Member {
        &self.team.members[self.device]
    }

    /// A program that concatenates as many inputs as `ty` has rows.
    fn stacker(&self, ty: &TensorType) -> Result<Arc<Binding<Divided>>> {
        let mut latest = lock(&self.stacker);
        if let Some((_, binding)) = latest.as_ref().filter(|(known, _)| known == ty) {
            return Ok(binding.clone());
        }
        let (mut builder, mut rows) = (GraphBuilder::default(), Vec::new());
        for _ in 0..ty.shape[0].known()? {
            let item = builder.input(TensorType::new(ty.dtype, &ty.shape[1..]));
            rows.extend(builder.push(NodeKind::Op(Op::Reshape(ty.shape.with(0, Size::ONE))), &[item])?);
        }
        let stacked = builder.push(NodeKind::Op(Op::Concat { axis: 0 }), &rows)?;
        let mut planner = Planner { team: &self.team, report: Report::new() };
        let binding = Binding::new(&planner.region(&builder.finish(&stacked), self.device)?, &Bindings::new())?;
        Ok(latest.insert((ty.clone(), Arc::new(binding))).1.clone())
    }
}

impl Backend for Divided {
    type Tensor = Value;
    type Place = Place;
    type Kernel = Kernel;
    type Bound = Option<Arc<dyn BoundProgram>>;

    fn bind(kernel: &Kernel, _: &Instruction<Self>, sizes: &Sizes) -> Result<Self::Bound> {
        let Kernel::Segment(segment) = kernel else { return Ok(None) };
        let mut own = sizes.symbols.clone();
        own.retain(|symbol, _| segment.symbols.contains(symbol));
        let mut recent = lock(&segment.recent);
        if let Some((_, bound)) = recent.iter().find(|(known, _)| *known == own) {
            return Ok(Some(bound.clone()));
        }
        let bound = segment.program.bind(&own)?;
        recent.truncate(MOST_BINDINGS - 1);
        recent.push_front((own, bound.clone()));
        Ok(Some(bound))
    }

    fn launch(
        &mut self,
        kernel: &Kernel,
        bound: &Self::Bound,
        step: &Instruction<Self>,
        _: &Sizes,
        frame: &mut Frame<Value>,
        host: &dyn Host,
    ) -> Result<()> {
        match kernel {
            Kernel::Segment(_) => {
                let inputs = step.operands.iter().map(|&operand| Ok(frame.take(operand).into_tensor()?.buffer));
                let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
                let outputs = bound.as_ref().expect("a segment is bound with its stage").run(&mut inputs, host)?;
                frame.put_all(&step.results, outputs.into_iter().map(Item::Tensor));
            }
            Kernel::Constant(value) => frame.put(step.results[0], Item::Tensor(value.clone())),
            Kernel::Copy { from, latest } => {
                let (from, to) = (&*step.place.team.members[*from].device, &*step.place.member().device);
                let item = match frame.take(step.operands[0]) {
                    Item::Tensor(value) => Item::Tensor(copy(&value, from, to, latest.as_ref())?),
                    Item::List(items) => {
                        Item::List(Arc::new(items.iter().map(|it| copy(it, from, to, None)).collect::<Result<_>>()?))
                    }
                };
                frame.put(step.results[0], item);
            }
        }
        Ok(())
    }

    fn check_type(value: &Value, ty: &TensorType) -> Result<()> {
        ensure!(value.ty == *ty, Value, "expected {ty}, not {}", value.ty);
        Ok(())
    }

    fn read_scalar(place: &Place, scalar: &Value) -> Result<i64> {
        let bytes = transfer::read(scalar, &*place.member().device)?;
        Ok(bytes[..].try_into().map_or(bytes[0].into(), i64::from_ne_bytes))
    }

    fn upload(place: &Place, ty: &TensorType, bytes: &[u8]) -> Result<Value> {
        upload(ty, bytes, &*place.member().device)
    }

    fn stack(place: &Place, rows: &[Value], ty: &TensorType) -> Result<Value> {
        Ok(crate::run(Self, &*place.stacker(ty)?, rows.iter().cloned(), &())?.remove(0))
    }
}

fn copy(value: &Value, from: &dyn Device, to: &dyn Device, latest: Option<&Mutex<Option<Replica>>>) -> Result<Value> {
    let latest = latest.filter(|_| !value.buffer.is_shared());
    let source = Arc::downgrade(&value.buffer);
    let known = latest.and_then(|latest| lock(latest).take_if(|(known, _)| known.ptr_eq(&source)));
    let buffer = known.map_or_else(|| transfer::copy(value, from, to), |(_, buffer)| Ok(buffer))?;
    if let Some(latest) = latest {
        *lock(latest) = Some((source, buffer.clone()));
    }
    Ok(Value { ty: value.ty.clone(), buffer })
}

pub(super) fn upload(ty: &TensorType, bytes: &[u8], device: &dyn Device) -> Result<Value> {
    ty.check_bytes(bytes)?;
    Ok(Value { ty: ty.clone(), buffer: device.upload(ty, bytes)? })
}
