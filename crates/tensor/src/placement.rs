//! Which device an operation runs on, and how tensors get to another.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};

use pelton_compiler::alone;
use pelton_device::{BoundProgram, DeviceHandle, transfer};
pub use pelton_exec::placement::Report;
use pelton_exec::placement::{Placed, Placement, compile};
use pelton_ir::encoding::Encode;
use pelton_ir::{Bindings, Error, NodeKind, Op, Result, error};
use pelton_runtime::sync::lock;

use crate::tensor::Data;
use crate::{Tensor, anywhere, autograd, dispatch};

/// Permission to run on other devices the operations that a tensor's own device does not support.
pub struct Fallback {
    devices: Vec<DeviceHandle>,
    report: Mutex<Report>,
}

thread_local!(static FALLBACK: RefCell<Option<Arc<Fallback>>> = const { RefCell::new(None) });

impl Fallback {
    /// The devices are in order of priority.
    pub fn new(devices: Vec<DeviceHandle>) -> Arc<Self> {
        Arc::new(Self { devices, report: Mutex::default() })
    }

    /// Where the work for other devices than the host has gone while this was in force.
    pub fn report(&self) -> Report {
        lock(&self.report).clone()
    }

    /// Puts the fallback in force on this thread until the guard is dropped.
    pub fn enter(self: Arc<Self>) -> impl Drop {
        let outer = set_fallback(Some(self));
        pelton_runtime::defer(move || drop(set_fallback(outer)))
    }
}

/// Sets this thread's fallback, and returns the former one.
pub fn set_fallback(fallback: Option<Arc<Fallback>>) -> Option<Arc<Fallback>> {
    FALLBACK.replace(fallback)
}

pub(crate) fn fallback() -> Option<Arc<Fallback>> {
    FALLBACK.with_borrow(Clone::clone)
}

pub fn fallbacks() -> Vec<DeviceHandle> {
    FALLBACK.with_borrow(|fallback| fallback.iter().flat_map(|fallback| fallback.devices.clone()).collect())
}

/// Adds work to the report of the fallback that is in force.
pub fn note(work: &Report) {
    let Some(fallback) = fallback() else { return };
    let mut report = lock(&fallback.report);
    for (device, counts) in work {
        let totals = report.entry(device.clone()).or_default();
        counts.iter().for_each(|(name, count)| *totals.entry(name).or_default() += count);
    }
}

/// The device of the operands that have been given one.
#[inline]
pub(crate) fn device_of<'a>(operation: impl Fn() -> &'static str, inputs: &[&'a Tensor]) -> Result<&'a DeviceHandle> {
    let Some((first, others)) = inputs.split_first() else { return anywhere() };
    let mut device = first.device();
    for other in others.iter().map(|other| other.device()) {
        if other.is(device) || other.is_anywhere() {
            continue;
        }
        if device.is_anywhere() {
            device = other;
        } else if other != device {
            return Err(mixed(device, other).within(operation()));
        }
    }
    Ok(device)
}

#[cold]
pub fn mixed(first: &DeviceHandle, second: &DeviceHandle) -> Error {
    if first.name() == second.name() {
        return error!(
            Runtime,
            "got tensors on the {first} of two plugins that have had one name; move one with to_device"
        );
    }
    error!(Runtime, "got tensors on both {first} and {second}; move one with to_device")
}

/// An operation as a program for a device that is not the host. One that is not supported is refused here.
pub(crate) fn program_for(device: &DeviceHandle, op: &Op, inputs: &[&Tensor]) -> Result<Arc<dyn BoundProgram>> {
    let (fallbacks, mut key) = (fallbacks(), Vec::new());
    op.write(&mut key);
    inputs.len().write(&mut key);
    inputs.iter().for_each(|input| input.ty().write(&mut key));
    // The program keeps these devices, and so their addresses.
    fallbacks.iter().for_each(|fallback| key.extend(Arc::as_ptr(&fallback.device()).addr().to_ne_bytes()));
    device.check()?;
    let known = device.cached(key, || {
        let graph = Arc::new(alone(NodeKind::Op(op.clone()), inputs.iter().map(|input| input.ty().clone().into()))?);
        let [inputs, outputs, nodes] =
            [inputs.len(), graph.outputs().len(), 1].map(|count| vec![device.clone(); count]);
        let placement =
            Placement { inputs: &inputs, outputs: &outputs, nodes: &nodes, fallbacks: &fallbacks, is_operation: true };
        let Placed { program, report } = compile(&graph, &placement, pelton_cpu::host()?)?;
        Ok((program.bind(&Bindings::new())?, report))
    })?;
    note(&known.1);
    Ok(known.0.clone())
}

impl Tensor {
    /// The same value on another device. Its gradient comes back.
    pub fn to_device(&self, device: &DeviceHandle) -> Result<Self> {
        let source = self.device();
        if source == device && !source.is_anywhere() || source.is(device) {
            return Ok(self.clone());
        }
        self.copied_to(device)
    }

    /// Whether it is on the device as that instance of its provider has it, and so is computed with those options.
    pub fn is_on(&self, device: &DeviceHandle) -> bool {
        let (own, is_traced) = (self.device(), matches!(self.data, Data::Traced(_)));
        !own.is_anywhere() && (own.is(device) || own == device && (own.is_host() || is_traced))
    }

    /// As [`Self::to_device`], but also from one instance of a provider to another.
    pub fn to_instance(&self, device: &DeviceHandle) -> Result<Self> {
        if self.device() == device && !device.is_host() && !self.is_on(device) {
            self.copied_to(device)
        } else {
            self.to_device(device)
        }
    }

    fn copied_to(&self, device: &DeviceHandle) -> Result<Self> {
        let mut moved = Self::from(match &self.data {
            Data::Array(array) => Data::Array(transfer::transfer(array, device)?),
            Data::Traced(traced) => Data::Traced(traced.on(device)),
        });
        if dispatch::is_recorded(&[self]) {
            autograd::record_move(self, &mut moved);
        }
        Ok(moved)
    }

    /// This tensor on the device, if it has been given none. One that has keeps its own.
    pub fn settled_on(&self, device: &DeviceHandle) -> Result<Self> {
        if self.device().is_anywhere() { self.to_device(device) } else { Ok(self.clone()) }
    }
}
