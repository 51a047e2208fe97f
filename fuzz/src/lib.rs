//! What the targets share. An error is a good answer to any input. A panic, an abort or a hang is a finding.

mod dice;
pub mod program;
pub mod protobuf;

use std::time::Duration;

use pelton_ir::TensorType;
use pelton_tensor::Tensor;

/// A valid program may loop for ever, so a run is asked to stop after this.
pub const PATIENCE: Duration = Duration::from_millis(200);
/// The length of each axis that a file leaves open.
pub const OPEN_SIZE: i64 = 2;

const MOST_INPUT_ELEMENTS: usize = 4096;
const MOST_MEMORY_BYTES: libc::rlim_t = 512 << 20;

/// Makes the machine small, so that a huge tensor is an error at once, and any other huge allocation aborts.
pub fn confine() {
    pelton_runtime::pool::set_threads(1);
    let limit = libc::rlimit { rlim_cur: MOST_MEMORY_BYTES, rlim_max: MOST_MEMORY_BYTES };
    // SAFETY: the pointer is to a live value of the right type.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) }, 0);
}

/// Ones and zeros in turn, which also serve as indices, axes and conditions. None for a large or impossible type.
pub fn small_input(ty: &TensorType) -> Option<Tensor> {
    ty.check().ok().filter(|()| ty.known_elements() <= MOST_INPUT_ELEMENTS)?;
    let values: Vec<_> = [1u8, 0].into_iter().cycle().take(ty.known_elements()).collect();
    Tensor::from_slice(&values, ty.shape.clone()).ok()?.astype(ty.dtype).ok()
}

/// Reads a result as its user would, if it is small.
pub fn read(result: &Tensor) {
    if result.wait().is_ok() && result.ty().known_elements() <= MOST_INPUT_ELEMENTS {
        result.to_vec::<f64>().expect("a result that is there can be read");
    }
}

/// Changes `data[..size]` with a mutator that knows its format, or else as libFuzzer would. Gives the new size.
pub fn mutate_with(data: &mut [u8], [size, most]: [usize; 2], mutate: impl FnOnce(&[u8]) -> Option<Vec<u8>>) -> usize {
    match mutate(&data[..size]).filter(|changed| changed.len() <= most) {
        Some(changed) => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, most),
    }
}
