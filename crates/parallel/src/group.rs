//! The shards of one process as a group. They meet, see each other's tensors, and each computes its own result.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex};

use pelton_ir::{BinaryOp, Error, Reduction, Result, Size, Span, bail, ensure, error};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::sync::{lock, wait_until};
use pelton_tensor::collective::{Collective, Communicator};
use pelton_tensor::{Handle, Tensor, ops};

type Offer = (Collective, Tensor);

pub(crate) struct Group {
    state: Mutex<State>,
    changed: Condvar,
    /// Whether a member is one run of a program, and leaves when that ends.
    is_one_run: bool,
}

#[derive(Default)]
struct State {
    offers: Vec<Option<Offer>>,
    /// For each member, the complete offers that it has not yet fetched.
    answers: Vec<Option<Arc<[Offer]>>>,
    /// Why no further meeting can be complete.
    end: Option<String>,
    first_failed: Option<usize>,
    /// The first error. Those of the other members follow from it.
    cause: Option<Error>,
    /// By id, the tensors that programs with collectives change, each with the shard that does.
    claims: HashMap<usize, (usize, Handle)>,
}

impl State {
    fn echo(&mut self, error: Error) -> Error {
        let cause = self.cause.get_or_insert_with(|| error.clone());
        error.echoing(cause)
    }
}

impl Group {
    pub fn new(size: usize, is_one_run: bool) -> Arc<Self> {
        let group = Self { state: Mutex::default(), changed: Condvar::new(), is_one_run };
        group.reopen(size);
        Arc::new(group)
    }

    pub fn reopen(&self, size: usize) {
        *lock(&self.state) = State { offers: vec![None; size], answers: vec![None; size], ..State::default() };
    }

    pub fn member(self: &Arc<Self>, rank: usize) -> Arc<dyn Communicator> {
        Arc::new(Member { group: self.clone(), rank, size: lock(&self.state).offers.len() })
    }

    /// Wakes the members that wait for this one.
    pub fn leave(&self, rank: usize, failure: Option<&Error>) {
        let (mut state, has_failed) = (lock(&self.state), failure.is_some());
        state.cause = state.cause.take().or_else(|| failure.cloned());
        state.first_failed = state.first_failed.or(has_failed.then_some(rank));
        let how = if has_failed { "has failed" } else { "has finished without it" };
        state.end.get_or_insert_with(|| format!("shard {rank} {how}"));
        self.changed.notify_all();
    }

    pub fn interrupt(&self) {
        let mut state = lock(&self.state);
        state.end.get_or_insert_with(|| "the caller was interrupted".into());
        state.echo(error!(Runtime, "the caller was interrupted")).mark_seen();
        self.changed.notify_all();
    }

    pub fn first_failed(&self) -> Option<usize> {
        lock(&self.state).first_failed
    }

    fn meet(&self, rank: usize, offer: Offer) -> Result<Arc<[Offer]>> {
        let collective = offer.0;
        {
            let mut state = lock(&self.state);
            state.offers[rank] = Some(offer);
            if state.end.is_none() && state.offers.iter().all(Option::is_some) {
                let all: Arc<[_]> = state.offers.iter_mut().filter_map(Option::take).collect();
                state.answers.fill(Some(all));
                self.changed.notify_all();
            }
        }
        wait_until(&self.state, &self.changed, |state| state.answers[rank].is_some() || state.end.is_some())?;
        let mut state = lock(&self.state);
        let answer = state.answers[rank].take();
        answer.ok_or_else(|| {
            let error =
                error!(Runtime, "{collective} was given up, since {}", state.end.as_deref().unwrap_or_default());
            state.echo(error)
        })
    }
}

struct Member {
    group: Arc<Group>,
    rank: usize,
    size: usize,
}

impl Communicator for Member {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&self, collective: Collective, x: &Tensor, _: Option<&str>) -> Result<Tensor> {
        x.wait()?;
        let details = || Details { bytes: x.ty().known_bytes(), ..Details::named(collective.to_string()) };
        let _span = profile::span(Category::Collective, details);
        let offers = self.group.meet(self.rank, (collective, x.clone()))?;
        let (first, ty) = (offers[0].0, offers[0].1.ty());
        if let Some(at) = offers.iter().position(|(other, y)| *other != first || y.ty() != ty) {
            let (other, y) = &offers[at];
            let error = error!(
                Runtime,
                "the collectives do not match: shard 0 is at {first} of {ty}, but shard {at} at {other} of {}",
                y.ty()
            );
            return Err(lock(&self.group.state).echo(error));
        }
        let here = |(_, y): &Offer| y.to_device(x.device());
        // In one order, so that all members get the same bits.
        let fold = |op, part: &dyn Fn(&Offer) -> Result<Tensor>| {
            offers[1..].iter().try_fold(part(&offers[0])?, |total, offer| total.binary(op, part(offer)?))
        };
        match collective {
            Collective::AllReduce(Reduction::Sum) => fold(BinaryOp::Add, &here),
            Collective::AllReduce(Reduction::Prod) => fold(BinaryOp::Mul, &here),
            Collective::AllReduce(Reduction::Max) => fold(BinaryOp::Max, &here),
            Collective::AllReduce(Reduction::Min) => fold(BinaryOp::Min, &here),
            Collective::AllGather => ops::concat(&offers.iter().map(here).collect::<Result<Vec<_>>>()?, 0),
            Collective::ReduceScatter => {
                let rows = ty.shape[0].floor_div(&self.size.into());
                let own = Span::new(&rows * Size::from(self.rank), rows);
                fold(BinaryOp::Add, &|(_, y)| y.narrow(0, own.clone())?.to_device(x.device()))
            }
            Collective::Broadcast { root } => here(&offers[root]),
            Collective::Reduce { root } if root == self.rank => fold(BinaryOp::Add, &here),
            Collective::Reduce { .. } => x.full_beside(ty.clone(), 0),
        }
    }

    fn claim(&self, changed: &Handle) -> Result<()> {
        let owner =
            lock(&self.group.state).claims.entry(changed.id()).or_insert_with(|| (self.rank, changed.clone())).0;
        ensure!(
            owner == self.rank,
            Unsupported,
            "a compiled function with collectives cannot change a tensor or .grad that the shards share, since each would \
             wait for the other; return the new values (pt.grad gives gradients), and store them outside"
        );
        Ok(())
    }

    fn program_ended(&self, failure: Option<&Error>) {
        if let Some(failure) = failure.filter(|failure| failure.host().is_none()) {
            lock(&self.group.state).end.get_or_insert_with(|| format!("shard {} has failed: {failure}", self.rank));
        }
        if failure.is_some() || self.group.is_one_run {
            self.group.leave(self.rank, failure);
        }
    }
}

/// The members of a group that a trace or a checkpoint runs one after the other, and which therefore cannot meet.
pub(crate) struct InTurn {
    pub rank: usize,
    pub size: usize,
}

impl Communicator for InTurn {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn check(&self) -> Result<()> {
        bail!(Unsupported, "a pmap inside jit or checkpoint cannot have collectives; write pmap(jit(fn)) instead")
    }

    fn start(&self, _: Collective, x: &Tensor, _: Option<&str>) -> Result<Tensor> {
        self.check().map(|()| x.clone())
    }

    fn program_ended(&self, _: Option<&Error>) {}
}
