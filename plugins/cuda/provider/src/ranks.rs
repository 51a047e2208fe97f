//! Exchanges with the devices of other ranks. They have a stream of their own, for which computing waits only when it first
//! uses a result.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use pelton_ir::{DType, Reduction, Result, bail, ensure, error};
use pelton_provider::{Answer, Datum, Exchange, Registry, Ticket, lock};

use crate::Cuda;
use crate::driver::{Address, Collective, Driver, Message, Stream, UniqueId};
use crate::timeline::wait_for;

pub struct Link<D: Driver> {
    /// With this device's rank.
    communicator: OnceLock<(D::Communicator, usize)>,
    under_way: Mutex<VecDeque<Transfer<D>>>,
    is_busy: AtomicBool,
}

struct Transfer<D: Driver> {
    ticket: Ticket,
    end: Arc<D::Event>,
    /// The buffer of the result, until the compute stream has been told to wait for it.
    unclaimed: Option<Address>,
    _holder: Box<dyn Send>,
}

impl<D: Driver> Link<D> {
    pub fn new() -> Self {
        Self { communicator: OnceLock::new(), under_way: Mutex::default(), is_busy: AtomicBool::new(false) }
    }

    /// Called before the compute stream uses a buffer.
    pub fn claim(&self, driver: &D, buffer: Address) -> Result<()> {
        if !self.is_busy.load(SeqCst) {
            return Ok(());
        }
        for transfer in lock(&self.under_way).iter_mut().filter(|it| it.unclaimed == Some(buffer)) {
            driver.hold_until(Stream::Compute, &transfer.end)?;
            transfer.unclaimed = None;
        }
        Ok(())
    }

    /// Whether the transfers up to the ticket are done within the time. It lets go of the buffers of those that are.
    pub fn wait(&self, driver: &D, ticket: Ticket, timeout: Option<Duration>) -> Result<bool> {
        while self.is_busy.load(SeqCst) {
            let oldest = lock(&self.under_way).front().filter(|it| it.ticket <= ticket).map(|it| Arc::clone(&it.end));
            let Some(end) = oldest else { break };
            if !wait_for(driver, &end, timeout)? {
                return Ok(false);
            }
            let mut under_way = lock(&self.under_way);
            let done = under_way.pop_front_if(|it| Arc::ptr_eq(&it.end, &end));
            self.is_busy.store(!under_way.is_empty(), SeqCst);
            drop((under_way, done));
        }
        Ok(true)
    }
}

impl<D: Driver> Cuda<D> {
    pub(crate) fn start_exchange(&self, exchange: Exchange<'_, Self>) -> Result<()> {
        let Exchange { kind, rank, dtype, operand, result, holder } = exchange;
        let (communicator, own_rank) =
            self.link.communicator.get().ok_or_else(|| error!(Runtime, "it has joined no ranks"))?;
        let collective = match kind {
            "sum" => Collective::AllReduce(Reduction::Sum),
            "prod" => Collective::AllReduce(Reduction::Prod),
            "max" => Collective::AllReduce(Reduction::Max),
            "min" => Collective::AllReduce(Reduction::Min),
            "all_gather" => Collective::AllGather,
            "reduce_scatter" => Collective::ReduceScatter,
            "broadcast" => Collective::Broadcast { root: rank },
            "reduce" => Collective::Reduce { root: rank },
            "send" => Collective::Send { to: rank },
            "recv" => Collective::Receive { from: rank },
            _ => bail!(Unsupported, "there is no exchange '{kind}'"),
        };
        let combines =
            matches!(collective, Collective::AllReduce(_) | Collective::ReduceScatter | Collective::Reduce { .. });
        let dtype = if combines { dtype } else { DType::U8 };
        let bytes = operand.iter().chain(&result).map(|(_, bytes)| *bytes).min().unwrap_or(0);
        if bytes == 0 {
            return Ok(());
        }
        let unclaimed = result.as_ref().map(|(place, _)| *place.buffer);
        let [source, target] = [operand, result].map(|it| it.map_or(Ok(0), |(place, _)| self.locate(&place)));
        let message = Message { collective, dtype, count: bytes / dtype.bytes(), source: source?, target: target? };
        self.link.wait(&self.driver, Ticket::MAX, Some(Duration::ZERO))?;
        // SAFETY: the holder keeps both buffers until the exchange is done.
        unsafe {
            if matches!(collective, Collective::Reduce { root } if root != *own_rank) {
                self.driver.clear(message.target, bytes)?;
            }
            self.driver.hold_until(Stream::Exchange, &self.driver.record(Stream::Compute)?)?;
            self.driver.exchange(communicator, &message)?;
        }
        let (end, mut under_way) = (Arc::new(self.driver.record(Stream::Exchange)?), lock(&self.link.under_way));
        under_way.push_back(Transfer { ticket: self.timeline.advance(), end, unclaimed, _holder: holder });
        self.link.is_busy.store(true, SeqCst);
        Ok(())
    }
}

fn hexadecimal(bytes: &[u8]) -> Answer {
    vec![("", Datum::Text(bytes.iter().map(|byte| format!("{byte:02x}")).collect()))]
}

/// What tells a GPU from all others, since NCCL refuses two ranks on one.
pub fn identity<D: Driver>(registry: &Registry<Cuda<D>>, arguments: &[Datum]) -> Result<Answer> {
    Ok(hexadecimal(&registry.adapter(Datum::device(arguments)?)?.uuid))
}

pub fn invite<D: Driver>(_: &Registry<Cuda<D>>, _: &[Datum]) -> Result<Answer> {
    Ok(hexadecimal(&D::unique_id()?))
}

pub fn join<D: Driver>(registry: &Registry<Cuda<D>>, arguments: &[Datum]) -> Result<Answer> {
    let &[Datum::Number(index), Datum::Number(rank), Datum::Number(size), Datum::Text(ref invitation)] = arguments
    else {
        bail!(Value, "takes the number of a GPU, its rank, the number of ranks, and what invite has given one of them");
    };
    let byte = |at: usize| u8::from_str_radix(invitation.get(at..at + 2)?, 16).ok();
    let id: Option<Vec<_>> = (0..invitation.len()).step_by(2).map(byte).collect();
    let id: UniqueId = id.and_then(|id| id.try_into().ok()).ok_or_else(|| error!(Value, "that is no invitation"))?;
    registry.with_device(index as usize, |device| {
        ensure!(
            rank < size && device.link.communicator.get().is_none(),
            Value,
            "it cannot be rank {rank} of {size}, or has joined already"
        );
        _ = device.link.communicator.set((device.driver.join(&id, rank as usize, size as usize)?, rank as usize));
        Ok(Vec::new())
    })
}
