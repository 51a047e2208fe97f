//! Processes as a group. All that they exchange goes through one stream, in order, while the devices go on working.

use std::sync::{Arc, Mutex};

use pelton_cpu::Exposed;
use pelton_device::{DeviceHandle, Stream, Token, promise};
use pelton_ir::{DType, Error, Result, ensure};
use pelton_runtime::fork::{away, generation};
use pelton_runtime::profile::{self, Category, Details};
use pelton_runtime::sync::lock;
use pelton_tensor::collective::{Collective, Communicator};
use pelton_tensor::{Tensor, host, interop, side_thread};

/// What moves the bytes. It is called on one thread.
pub trait Transport: Send + Sync {
    /// Fails on every rank unless all are about to do what this describes.
    fn agree(&self, description: &str) -> Result<()>;

    /// Refuses all later steps, since the other ranks have gone ahead with one that has failed here.
    fn abandon(&self, reason: &Error) -> Result<()>;

    fn exchange(&self, collective: Collective, dtype: DType, operand: &Exposed, result: &Exposed) -> Result<()>;
}

pub struct Ranks {
    rank: usize,
    size: usize,
    transport: Arc<dyn Transport>,
    /// The device whose tensors go straight to those of the other ranks, and not through the transport.
    linked: Option<DeviceHandle>,
    stream: Stream,
    /// The latest program with collectives, and the address of its stream.
    latest: Mutex<Option<(usize, Token)>>,
    generation: u32,
}

impl Ranks {
    pub fn new(rank: usize, size: usize, transport: Arc<dyn Transport>, linked: Option<DeviceHandle>) -> Self {
        let (stream, latest) = (Stream::named("MPI"), Mutex::default());
        Self { rank, size, transport, linked, stream, latest, generation: generation() }
    }

    /// Runs any other use of the transport in its turn, and waits for it.
    pub fn in_turn(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.check()?;
        ensure!(!pelton_device::is_in_callback(), Unsupported, "a host callback cannot talk to other ranks");
        self.admit(None)?;
        self.stream.run(|| away(work))
    }
}

fn failed(error: &Error) -> String {
    format!("a failure ({error})")
}

/// Gives what this rank has prepared, once all are ready for the same step. If that has failed, it tells the others.
fn agreed<T>(transport: &dyn Transport, description: String, prepared: Result<T>) -> Result<T> {
    let agreement = transport.agree(&prepared.as_ref().map_or_else(failed, |_| description));
    prepared.and_then(|prepared| agreement.map(|()| prepared))
}

impl Communicator for Ranks {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn check(&self) -> Result<()> {
        ensure!(self.generation == generation(), Runtime, "the child of a fork is no rank, and cannot talk to them");
        Ok(())
    }

    fn start(&self, collective: Collective, x: &Tensor, program: Option<&str>) -> Result<Tensor> {
        self.check()?;
        let (ty, transport) = (collective.result(x.ty(), &self.size.into())?, self.transport.clone());
        let within = program.map_or_else(String::new, |fingerprint| format!(" in the program {fingerprint:.16}"));
        // Stages run side by side, so that ranks could otherwise pair the collectives of different ones.
        let stage = side_thread::stage().map_or_else(String::new, |stage| format!(" in stage {stage}"));
        let linked = self.linked.clone().filter(|linked| linked == x.device());
        let (x, route) = if linked.is_some() { (x.detach(), " between devices") } else { (x.on_host()?, "") };
        let (description, result_type) = (format!("{collective} of {}{route}{stage}{within}", x.ty()), ty.clone());
        let (bytes, home) = (x.ty().known_bytes(), linked.as_ref().unwrap_or(host()?).clone());
        let result = promise(&self.stream, x.array()?.clone(), (ty, &home), move |operand| {
            let _span =
                profile::span(Category::Collective, || Details { bytes, ..Details::named(collective.to_string()) });
            if let Some(device) = linked {
                let (operand, (kind, root)) = (agreed(&*transport, description, operand)?, collective.kind_and_root());
                let result = interop(&device)?.exchange(kind, root, Some(&*operand), Some(&result_type));
                let result = result.inspect_err(|error| drop(transport.abandon(error)))?;
                return Ok(result.expect("a result was asked for"));
            }
            let memory = operand.and_then(|operand| Ok((Exposed::of(&*operand)?, Exposed::unwritten(&result_type)?)));
            let (operand, result) = agreed(&*transport, description, memory)?;
            transport.exchange(collective, result_type.dtype, &operand, &result).map(|()| result.buffer())
        });
        result.map(Tensor::from)
    }

    fn admit(&self, stream: Option<&Stream>) -> Result<()> {
        let latest = lock(&self.latest).clone();
        let may_overtake = |(earlier, _): &(usize, Token)| stream.is_none_or(|stream| address(stream) != *earlier);
        latest.filter(may_overtake).map_or(Ok(()), |(_, token)| token.wait_quietly())
    }

    fn launched(&self, stream: &Stream, token: &Token) {
        *lock(&self.latest) = Some((address(stream), token.clone()));
    }

    fn program_ended(&self, failure: Option<&Error>) {
        if let Some(failure) = failure.filter(|_| self.check().is_ok()) {
            let (transport, description) = (self.transport.clone(), failed(failure));
            // The others hear of it at their next collective. This rank has its own error.
            self.stream.post(move || away(|| transport.agree(&description)));
        }
    }
}

fn address(stream: &Stream) -> usize {
    std::ptr::from_ref(stream).addr()
}
