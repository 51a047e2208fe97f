//! `pelton._core`: thin glue, and the only crate that knows Python. Its interface is python/pelton/_core.pyi.

#![deny(unsafe_code)]

mod arguments;
mod array;
mod autograd;
mod debug;
mod default_float;
mod device;
mod dtype;
mod error;
mod exchange;
mod executable;
mod exit;
mod formats;
mod guards;
mod held;
mod identity;
mod nn;
mod onnx;
mod ops;
mod parallel;
mod picks;
mod plugin;
mod primitive;
mod process;
mod scope;
mod sparse;
mod stamp;
mod symbolic;
mod table;
mod tensor;
mod trace;

use pelton_runtime::memory::SmallCache;
use pyo3::prelude::*;

use self::table::{forward, methods, tensor_functions};

#[global_allocator]
static ALLOCATOR: SmallCache = SmallCache;

// Inline operations rely on the GIL to keep them apart from a fork.
#[pymodule(gil_used = true)]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::{
            arange, arg_reduce, argsort, astype, binary, broadcast_to, check_indices, concat, copy, full,
            get_rng_state, integers, manual_seed, matmul, normal, permute_dims, promote, put_along_axis, reduce,
            require, scan, searchsorted, select, set_rng_state, stack_samples, take, take_along_axis, unary, uniform,
            update,
        },
        autograd::{
            PyHook, backward, checkpoint, depends_on_more, get_autocast, gradients, is_grad_enabled, record,
            release_variables, set_autocast, set_grad_enabled, snapshot, variable,
        },
        debug::{profile_clock, replay, set_observer, set_profiling, step, take_spans},
        default_float::set_default_float,
        device::{PyDevice, PyFallback, has_device, host_devices, is_on, set_fallback, to_device},
        dtype::PyDType,
        exchange::buffer::raise_swallowed,
        exchange::device::{device_address, from_device_address, lend_on_device, write_on_device},
        exchange::dlpack::{from_dlpack, from_dlpack_on, to_dlpack, to_dlpack_on_device},
        exchange::{donate_numpy, from_numpy, read_into, shared_memory, to_bytes},
        executable::{PyExecutable, PyMismatch, PyToken},
        exit::{fail_at_exit, finish_callbacks, raise_unseen_at_exit},
        formats::{PyReader, write_executable, write_safetensors},
        guards::changed_records,
        nn::{after, mark_state, optimizer_step, shows_state},
        onnx::checkpoint::{checkpoint_uses_data_file, read_checkpoint, write_checkpoint},
        onnx::codes::{pack_codes, unpack_codes},
        onnx::export::{keep_attention_as_written, onnx_export},
        onnx::model::OnnxModel,
        onnx::session::{OnnxSession, OnnxStop},
        onnx::trainable::{OnnxSaved, OnnxTrainable},
        onnx::{onnx_elements, onnx_operators},
        ops::PyOperation,
        parallel::collectives::{PyAveraging, all_gather, all_reduce, broadcast, membership, reduce_scatter},
        parallel::pipeline::{PyConveyor, PyItem, PyStaged, wait_for},
        parallel::ranks::{PyMemory, PyRanks, receive_on_device, send_from_device},
        parallel::shards::{execute_sharded, map_shards, shard_failures},
        plugin::{PyInstance, PyLibrary, close_plugins},
        primitive::primitive,
        process::{
            after_fork_in_child, after_fork_in_parent, before_fork, empty_cache, get_num_threads, instruction_set,
            instruction_sets, is_blocking, largest_buffers, memory_stats, panic, raise_unseen, reset_peak_memory,
            set_blocking, set_num_threads, sync,
        },
        scope::PyScope,
        sparse::sparse_product,
        stamp::ValueStamp,
        symbolic::{Expression, combine_sizes, outgrown_sizes, size_holds, specialize},
        tensor::PyTensor,
        trace::{
            cond, handle_id, hold_one_value, is_tracing, outside_trace, trace_argument, trace_callback, trace_declare,
            trace_function, trace_integer, trace_position, trace_share_bases, trace_stage, while_loop,
        },
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::process::register(module)?;
        crate::dtype::register(module)?;
        crate::ops::register(module)?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
        module.add("COMMIT", env!("PELTON_COMMIT"))?;
        module.add("DEFAULT_ENTRY", pelton_providers::plugin::DEFAULT_ENTRY)?;
        module.add("MOST_HOST_DEVICES", pelton_cpu::MOST_HOST_DEVICES)?;
        module.add("MOST_SPANS", pelton_runtime::profile::MOST_SPANS)?;
        module.add("ONNX_OPSET", pelton_onnx::NEWEST_OPSET)?;
        module.add("ONNX_TRAINING_MODEL_MARK", pelton_onnx::artifacts::TRAINING_MODEL_MARK)?;
        // PyO3 lists every name there, and the stub would have to repeat the list.
        module.delattr("__all__")
    }
}
