//! Collectives: operations that all members of a group call together. Each is linear, and has another as its adjoint.

mod relay;

use std::fmt;
use std::sync::{Arc, OnceLock};

use pelton_device::{Stream, Token};
use pelton_ir::{Axes, BinaryOp, DType, Error, Reduction, Result, Shape, Size, Span, TensorType, ensure, error};

pub use self::relay::{Relay, has_collectives};
use crate::autograd::{self, Pull};
use crate::ops::concat;
use crate::{Handle, Tensor, dispatch, side_thread, trace};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Collective {
    AllReduce(Reduction),
    /// The members' tensors one after the other along the first axis.
    AllGather,
    /// Each member gets its rows of the sum.
    ReduceScatter,
    Broadcast {
        root: usize,
    },
    /// The root gets the sum, and the others zeros.
    Reduce {
        root: usize,
    },
}

/// One member's end of a group.
pub trait Communicator: Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Says why it cannot be used, if so.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// The result may be pending, and on any device. `program` is the fingerprint of the compiled function that calls.
    fn start(&self, collective: Collective, x: &Tensor, program: Option<&str>) -> Result<Tensor>;

    /// Called before a program with collectives is queued on `stream`, or with none before an eager collective. It
    /// returns once the new one cannot overtake an earlier one.
    fn admit(&self, _stream: Option<&Stream>) -> Result<()> {
        Ok(())
    }

    /// Called for each tensor that such a program changes, or whose gradient it does.
    fn claim(&self, _changed: &Handle) -> Result<()> {
        Ok(())
    }

    fn launched(&self, _stream: &Stream, _token: &Token) {}

    /// Hears how such a program has ended. After a failure, the others must not wait for its remaining collectives.
    fn program_ended(&self, failure: Option<&Error>);
}

static WORLD: OnceLock<Arc<dyn Communicator>> = OnceLock::new();

/// Makes it the communicator of all threads that are no shards. The first one stays.
pub fn set_world(world: Arc<dyn Communicator>) {
    let _ = WORLD.set(world);
}

pub fn current() -> Option<Arc<dyn Communicator>> {
    side_thread::communicator().or_else(|| WORLD.get().cloned())
}

pub fn required() -> Result<Arc<dyn Communicator>> {
    let remedy = "call pelton.distributed.init() first, or use it inside pmap or execute_sharded";
    current().ok_or_else(|| error!(Runtime, "a collective needs a group; {remedy}"))
}

impl Collective {
    pub fn result(self, x: &TensorType, members: &Size) -> Result<TensorType> {
        let rows = |rows: Size| TensorType::new(x.dtype, x.shape.with(0, rows));
        Ok(match self {
            Self::AllGather | Self::ReduceScatter if x.rank() == 0 => {
                return Err(error!(Value, "{self}: needs a first axis, but got a 0-d tensor"));
            }
            Self::AllGather => rows(&x.shape[0] * members),
            Self::ReduceScatter => {
                let each = x.shape[0].floor_div(members);
                let divides = (&each * members).may_equal(&x.shape[0]);
                ensure!(divides, Value, "{self}: the rows of {x} do not divide among {members} members");
                rows(each)
            }
            Self::Broadcast { root } | Self::Reduce { root } => {
                ensure!(!members.surely_at_most(&root.into()), Value, "{self}: there are only {members} members");
                x.clone()
            }
            Self::AllReduce(_) => x.clone(),
        })
    }

    /// What a transport calls it, and its root.
    pub fn kind_and_root(self) -> (&'static str, usize) {
        match self {
            Self::AllReduce(reduction) => (reduction.name(), 0),
            Self::AllGather => ("all_gather", 0),
            Self::ReduceScatter => ("reduce_scatter", 0),
            Self::Broadcast { root } => ("broadcast", root),
            Self::Reduce { root } => ("reduce", root),
        }
    }

    /// Gives the collective that computes the gradient. Of the all-reduces, only a sum is ever recorded.
    fn adjoint(self) -> Self {
        match self {
            Self::AllReduce(_) => self,
            Self::AllGather => Self::ReduceScatter,
            Self::ReduceScatter => Self::AllGather,
            Self::Broadcast { root } => Self::Reduce { root },
            Self::Reduce { root } => Self::Broadcast { root },
        }
    }

    /// Other work can go on between this and [`Started::finish`], in a compiled function too.
    pub fn start(self, x: &Tensor) -> Result<Started> {
        current().map_or(Ok(()), |communicator| communicator.check())?;
        let combines = !matches!(self, Self::AllGather | Self::Broadcast { .. });
        // NCCL has no 16-bit integers.
        let wide =
            if matches!(x.dtype(), DType::Bool | DType::I16 | DType::U16) { DType::I32 } else { x.dtype().widened() };
        let sent = x.detach().astype(if combines { wide } else { x.dtype() })?;
        let members = if matches!(self, Self::AllGather | Self::ReduceScatter) || current().is_some() {
            size()?
        } else {
            // The run will check a root.
            Size::from(i64::MAX)
        };
        let ty = self.result(sent.ty(), &members)?;
        let handle = match trace::is_active() {
            true => relay::trace_start(self, &sent)?,
            false => {
                let communicator = required()?;
                communicator.admit(None)?;
                communicator.start(self, &sent.unshared()?, None)?
            }
        };
        Ok(Started { collective: self, operand: x.clone(), handle, ty })
    }

    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        self.start(x)?.finish()
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(reduction) => write!(f, "all_reduce({})", reduction.name()),
            Self::AllGather => f.write_str("all_gather"),
            Self::ReduceScatter => f.write_str("reduce_scatter"),
            Self::Broadcast { root } => write!(f, "broadcast(root={root})"),
            Self::Reduce { root } => write!(f, "reduce(root={root})"),
        }
    }
}

pub struct Started {
    collective: Collective,
    operand: Tensor,
    /// The pending result or, in a trace, the number by which the program will ask for it.
    handle: Tensor,
    ty: TensorType,
}

impl Started {
    pub fn finish(self) -> Result<Tensor> {
        let Self { collective, operand, handle, ty } = self;
        let result = if trace::is_active() { relay::trace_finish(&handle, ty)? } else { handle };
        let mut result = [result.astype(operand.dtype())?.to_device(operand.device())?];
        let pull =
            move |pull: &Pull<'_>| Ok(vec![pull.grad(0).map(|grad| collective.adjoint().apply(grad)).transpose()?]);
        autograd::record_custom(&[&operand], &mut result, pull);
        let [result] = result;
        Ok(result)
    }
}

/// The number of members. A trace without a group leaves it to each run.
pub fn size() -> Result<Size> {
    if trace::is_active() && current().is_none() {
        return Collective::AllReduce(Reduction::Sum)
            .apply(&Tensor::full(TensorType::scalar(DType::I64), 1)?)?
            .to_size();
    }
    Ok(required()?.size().into())
}

pub fn all_reduce(x: &Tensor, reduction: Reduction) -> Result<Tensor> {
    if reduction == Reduction::Sum || !(x.dtype().is_float() || dispatch::is_recorded(&[x])) {
        return Collective::AllReduce(reduction).apply(x);
    }
    // Reducing the gathered tensors locally gives the gradient, and the treatment of NaN, of an ordinary reduction.
    Collective::AllGather.apply(&x.merge_axes(0..0)?)?.reduce(reduction, Axes::one(0), false)
}

pub fn all_mean(x: &Tensor) -> Result<Tensor> {
    let x = x.as_float()?;
    all_reduce(&x.astype(x.dtype().widened())?, Reduction::Sum)?.binary(BinaryOp::Div, size()?)?.astype(x.dtype())
}

/// Outside a trace, the members may have different numbers of rows. A 0-d tensor counts as one row.
pub fn all_gather(x: &Tensor) -> Result<Tensor> {
    let x = if x.rank() == 0 { x.merge_axes(0..0)? } else { x.clone() };
    if trace::is_active() {
        return Collective::AllGather.apply(&x);
    }
    let own = Tensor::from_slice(&[x.shape()[0].known()? as i64], Shape::from([1usize]))?;
    let counts = Collective::AllGather.apply(&own)?.to_vec::<i64>()?;
    let most = counts.iter().copied().max().unwrap_or(0);
    if counts.iter().all(|&count| count == most) {
        return Collective::AllGather.apply(&x);
    }
    let padded = x.pad_axis(0, Size::ZERO, Size::from(most) - &x.shape()[0], 0.into())?;
    let gathered = Collective::AllGather.apply(&padded)?;
    let rows = counts.iter().zip(0i64..).map(|(&count, at)| gathered.narrow(0, Span::new(at * most, count)));
    concat(&rows.collect::<Result<Vec<_>>>()?, 0)
}
