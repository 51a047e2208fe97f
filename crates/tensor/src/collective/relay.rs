//! Collectives in a graph. They are callbacks that a communicator answers: one starts the collective, and a later one
//! waits for it. So they keep their order, and work on every device.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pelton_device::{Array, Device, DeviceHandle, Host, Value, may_wait};
use pelton_ir::{DType, Error, Graph, NodeKind, Reduction, Result, TensorType, ensure, error};
use pelton_runtime::sync::lock;

use super::{Collective, Communicator};
use crate::{Tensor, anywhere, trace};

/// A callback's number holds, from its highest bits: this flag, a serial number, the root and the kind.
const FLAG: usize = NodeKind::COLLECTIVE;
const KIND_BITS: u32 = 4;
const ROOT_BITS: u32 = 24;
const FINISH: usize = 0;

fn kinds(root: usize) -> [Collective; 8] {
    use Collective::*;
    let [sum, prod, max, min] = [Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min].map(AllReduce);
    [sum, prod, max, min, AllGather, ReduceScatter, Broadcast { root }, Reduce { root }]
}

fn traced(code: usize, operand: &Tensor, result: TensorType) -> Result<Tensor> {
    let function = FLAG | trace::next_collective() << (ROOT_BITS + KIND_BITS) | code;
    Ok(trace::callback(function, &[operand], vec![result])?.remove(0))
}

pub(super) fn trace_start(collective: Collective, x: &Tensor) -> Result<Tensor> {
    let root = if let Collective::Broadcast { root } | Collective::Reduce { root } = collective { root } else { 0 };
    ensure!(root < 1 << ROOT_BITS, Value, "{collective}: there is no such member");
    let kind = kinds(root).iter().position(|&kind| kind == collective).expect("all kinds are listed");
    traced(root << KIND_BITS | (kind + 1), x, TensorType::scalar(DType::I64))
}

pub(super) fn trace_finish(handle: &Tensor, result: TensorType) -> Result<Tensor> {
    traced(FINISH, handle, result)
}

pub fn has_collectives(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| node.kind.is_collective() || node.kind.regions().any(|it| has_collectives(it)))
}

/// The host of a program with collectives.
pub struct Relay {
    pub communicator: Arc<dyn Communicator>,
    others: Arc<dyn Host + Send>,
    fingerprint: Arc<str>,
    /// The operand is kept too, so that it is freed at the same step of every run, as a memory plan wants.
    started: Mutex<HashMap<i64, [Tensor; 2]>>,
}

impl Relay {
    pub fn new(communicator: Arc<dyn Communicator>, others: Arc<dyn Host + Send>, fingerprint: Arc<str>) -> Self {
        Self { communicator, others, fingerprint, started: Mutex::default() }
    }

    /// The number that a start gives to its finish stays on the host, since nothing else reads it.
    fn answer(&self, function: usize, device: &DeviceHandle, argument: Value, declared: &TensorType) -> Result<Value> {
        let (kind, root) = (function % (1 << KIND_BITS), (function >> KIND_BITS) % (1 << ROOT_BITS));
        if kind == FINISH {
            let number = Tensor::from_value(argument)?.item::<i64>()?;
            let [_, result] =
                lock(&self.started).remove(&number).ok_or_else(|| error!(Runtime, "no collective has started"))?;
            may_wait(|| result.wait())?;
            let ty = result.ty().clone();
            ensure!(ty == *declared, Value, "a collective gives {ty} in this group, but was traced with {declared}");
            return Ok(Value { ty, buffer: result.to_device(device)?.array()?.wait()?.clone() });
        }
        let operand = Tensor::from(Array::ready(argument.ty, device.clone(), argument.buffer)).unshared()?;
        let collective = kinds(root)[kind - 1];
        collective.result(operand.ty(), &self.communicator.size().into())?;
        let result = self.communicator.start(collective, &operand, Some(&self.fingerprint))?;
        lock(&self.started).insert(function as i64, [operand, result]);
        Tensor::full(TensorType::scalar(DType::I64), function as i64)?.to_value()
    }
}

impl Host for Relay {
    fn call(&self, function: usize, mut arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        if function & FLAG == 0 {
            return self.others.call(function, arguments, results);
        }
        Ok(vec![self.answer(function, anywhere()?, arguments.remove(0), &results[0])?])
    }

    fn collective(&self, function: usize, device: &dyn Device, argument: Value, result: &TensorType) -> Result<Value> {
        self.answer(function, &DeviceHandle::of(device)?, argument, result)
    }

    fn inner(&self) -> Option<&dyn Host> {
        Some(&*self.others)
    }

    fn ended(&self, failure: Option<&Error>) {
        self.communicator.program_ended(failure);
    }
}
