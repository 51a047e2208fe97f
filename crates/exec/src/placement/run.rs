//! The backend of a program that is divided among devices. Its kernels are segments, constants, copies and
//! collectives.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use pelton_device::{BoundProgram, Buffer, Device, Host, Program, Value, guarded, transfer};
use pelton_ir::{Bindings, GraphBuilder, NodeKind, Op, Result, Size, Symbol, TensorType, ensure};
use pelton_runtime::sync::lock;

use super::plan::Planner;
use super::{Member, Report, Team};
use crate::{Backend, Binding, Frame, Instruction, Item, Sizes};

/// How many sets of sizes a segment stays bound for.
const MOST_BINDINGS: usize = 32;

/// It holds the run's inputs, so that they outlive a failure. The finale borrows those that it may write over.
#[derive(Default)]
pub(super) struct Divided(Rc<RefCell<Vec<Arc<dyn Buffer>>>>);

/// Takes the place of an input that is elsewhere.
struct Absent;

impl Buffer for Absent {}

impl Divided {
    pub fn keeping<R>(inputs: &mut [Arc<dyn Buffer>], run: impl FnOnce(Self) -> R) -> R {
        let absent: Arc<dyn Buffer> = Arc::new(Absent);
        let kept = Rc::new(RefCell::new(vec![absent; inputs.len()]));
        kept.borrow_mut().swap_with_slice(inputs);
        let backend = Self(kept.clone());
        let _back = pelton_runtime::defer(move || kept.borrow_mut().swap_with_slice(inputs));
        run(backend)
    }
}

pub(super) enum Kernel {
    Segment(Segment),
    Constant(Value),
    /// The number of its callback.
    Collective(usize),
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
    pub finale: Option<Finale>,
    pub recent: Mutex<VecDeque<(Bindings, Arc<dyn BoundProgram>)>>,
}

/// What the last segment of a program needs, to be donated the program's inputs.
pub(super) struct Finale {
    /// For each operand, which input it is.
    pub origins: Vec<Option<usize>>,
    pub is_operation: bool,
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
        sizes: &Sizes,
        frame: &mut Frame<Value>,
        host: &dyn Host,
    ) -> Result<()> {
        match kernel {
            Kernel::Segment(segment) => {
                let inputs = step.operands.iter().map(|&operand| Ok(frame.take(operand).into_tensor()?.buffer));
                let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
                let bound = bound.as_ref().expect("a segment is bound with its stage");
                let outputs = match &segment.finale {
                    Some(finale) => finale.run(&**bound, &mut inputs, &mut self.0.borrow_mut(), host)?,
                    None => bound.run(&mut inputs, host)?,
                };
                frame.put_all(&step.results, outputs.into_iter().map(Item::Tensor));
            }
            &Kernel::Collective(function) => {
                let (device, argument) = (&*step.place.member().device, frame.take(step.operands[0]).into_tensor()?);
                let result = host.collective(function, device, argument, sizes.type_of(step.results[0]))?;
                frame.put(step.results[0], Item::Tensor(result));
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
        Ok(crate::run(Self::default(), &*place.stacker(ty)?, rows.iter().cloned(), &())?.remove(0))
    }
}

impl Finale {
    /// Lets go of the `kept` inputs for the time of the run, so that one which nobody else holds is donated.
    fn run(
        &self,
        program: &dyn BoundProgram,
        operands: &mut [Arc<dyn Buffer>],
        kept: &mut [Arc<dyn Buffer>],
        host: &dyn Host,
    ) -> Result<Vec<Value>> {
        let absent: Arc<dyn Buffer> = Arc::new(Absent);
        let offered = || self.origins.iter().enumerate().filter_map(|(at, origin)| Some((at, (*origin)?)));
        for (at, origin) in offered() {
            kept[origin] = absent.clone();
            if let Some(donation) = operands[at].donation().filter(|_| !self.is_operation) {
                operands[at] = donation;
            }
        }
        let outcome = guarded(|| program.run(operands, host));
        offered().for_each(|(at, origin)| kept[origin] = operands[at].clone());
        outcome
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
