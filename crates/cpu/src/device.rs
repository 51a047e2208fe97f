use std::sync::{Arc, Mutex, OnceLock};

use pelton_device::{Buffer, Device, DeviceHandle, Input, Program};
use pelton_ir::{Error, ErrorKind, Graph, Op, Outputs, Result, TensorType, ensure, few};
use pelton_runtime::sync::lock;
use pelton_simd::Isa;

use crate::ops;
use crate::program::CpuProgram;
use crate::storage::Storage;
use crate::view::{Operand, Output, View};

/// The name of the instruction set that kernels use, or why `PELTON_ISA` cannot be followed.
pub fn instruction_set() -> Result<&'static str> {
    Isa::requested().map(|_| Isa::current().name()).map_err(|reason| Error::new(ErrorKind::Runtime, reason))
}

/// The names of those that this processor runs.
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().map(Isa::name).collect()
}

/// Whether products of bfloat16 are faster than those of float32, with the instruction set in use.
pub fn gains_from_bfloat16() -> bool {
    pelton_gemm::formats::Pair::is_faster()
}

/// `cpu:0`
pub fn host() -> Result<&'static DeviceHandle> {
    static HOST: OnceLock<Result<DeviceHandle>> = OnceLock::new();
    HOST.get_or_init(|| instruction_set().map(|_| host_device(0))).as_ref().map_err(Clone::clone)
}

fn host_device(index: usize) -> DeviceHandle {
    DeviceHandle::new(format!("cpu:{index}"), Arc::new(Cpu))
}

pub const MOST_HOST_DEVICES: usize = 64;

static FURTHER_HOSTS: Mutex<Vec<DeviceHandle>> = Mutex::new(Vec::new());

/// `cpu:0` and those after it, at least `count` in all. Each has its own stream, and they share the cores and memory.
pub fn host_devices(count: usize) -> Result<Vec<DeviceHandle>> {
    ensure!(count <= MOST_HOST_DEVICES, Value, "the CPU has at most {MOST_HOST_DEVICES} devices, not {count}");
    let mut further = lock(&FURTHER_HOSTS);
    let missing = further.len() + 1..count;
    further.extend(missing.map(host_device));
    Ok([host()?].into_iter().chain(&*further).cloned().collect())
}

/// Where the values from outside arrive. See [`DeviceHandle::as_anywhere`].
#[inline]
pub fn anywhere() -> Result<&'static DeviceHandle> {
    static ANYWHERE: OnceLock<Result<DeviceHandle>> = OnceLock::new();
    ANYWHERE.get_or_init(|| Ok(host()?.as_anywhere())).as_ref().map_err(Clone::clone)
}

pub(crate) struct Cpu;

impl Device for Cpu {
    fn is_host(&self) -> bool {
        true
    }

    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(ops::creation::from_bytes(ty, bytes)?))
    }

    fn download(&self, buffer: &dyn Buffer, bytes: &mut [u8]) -> Result<()> {
        let view = View::of(buffer).row_major()?;
        match view.storage() {
            Storage::Mapped(mapped) if view.len() > 0 => mapped.0.copy_out(view.offset * view.dtype.bytes(), bytes),
            _ => with_bits!(view.dtype, T => bytes.copy_from_slice(bytemuck::cast_slice::<T, u8>(view.data()))),
        }
        Ok(())
    }

    fn filled(&self, ty: &TensorType, fill: &dyn Fn(&mut [u8]) -> Result<()>) -> Result<Arc<dyn Buffer>> {
        let mut output = Output::of(ty)?;
        fill(output.bytes_mut())?;
        Ok(Arc::new(output.finish()))
    }

    fn supports(&self, _: &Graph) -> Result<bool> {
        Ok(true)
    }

    fn compile(&self, graph: Arc<Graph>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(CpuProgram::new(crate::compile::optimize(&graph)?)?))
    }

    fn execute(&self, op: &Op, operands: &[Input<'_>], results: &[&TensorType]) -> Result<Outputs<Arc<dyn Buffer>>> {
        if matches!(op, Op::After) {
            return Ok(Outputs::from_buf([operands[0].buffer().clone()]));
        }
        few!(let inputs = operands, |operand| Operand::new(operand));
        ops::run_into(op, inputs, results, |view| Arc::new(view) as _)
    }
}
