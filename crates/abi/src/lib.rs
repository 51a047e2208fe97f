//! The C interface between Pelton and its plugins. `pelton_plugin.h` is generated from this file, and its opening
//! comment, in `cbindgen.toml`, gives the rules that hold throughout.

#![no_std]
#![forbid(unsafe_code)]

use core::ffi::{c_char, c_void};

/// Changes only if an old plugin could no longer work. Appending a field does not change it.
pub const PELTON_ABI_VERSION: u32 = 1;

/// The room in a `why`, `text` or `key` that Pelton passes, the final zero included.
pub const PELTON_TEXT_BYTES: usize = 1024;

/// A size or an attribute that is not known yet. `supports` sees it, and so does the `compile` of a plugin that
/// `binds_sizes`.
pub const PELTON_UNKNOWN: i64 = -9223372036854775807;

/// The outcome of a call. Each failure becomes the Python exception of its kind.
pub type PeltonStatus = i32;
pub const PELTON_OK: PeltonStatus = 0;
pub const PELTON_FAILED: PeltonStatus = 1;
pub const PELTON_INVALID_VALUE: PeltonStatus = 2;
pub const PELTON_OUT_OF_RANGE: PeltonStatus = 3;
pub const PELTON_DIVISION_BY_ZERO: PeltonStatus = 4;
pub const PELTON_OUT_OF_MEMORY: PeltonStatus = 5;
pub const PELTON_UNSUPPORTED: PeltonStatus = 6;

/// A bool is a byte that holds 0 or 1. Later releases may add dtypes.
pub type PeltonDType = u32;
pub const PELTON_BOOL: PeltonDType = 0;
pub const PELTON_INT8: PeltonDType = 1;
pub const PELTON_INT16: PeltonDType = 2;
pub const PELTON_INT32: PeltonDType = 3;
pub const PELTON_INT64: PeltonDType = 4;
pub const PELTON_UINT8: PeltonDType = 5;
pub const PELTON_UINT16: PeltonDType = 6;
pub const PELTON_UINT32: PeltonDType = 7;
pub const PELTON_UINT64: PeltonDType = 8;
pub const PELTON_FLOAT16: PeltonDType = 9;
pub const PELTON_BFLOAT16: PeltonDType = 10;
pub const PELTON_FLOAT32: PeltonDType = 11;
pub const PELTON_FLOAT64: PeltonDType = 12;

/// What a run may do with one of its inputs.
pub type PeltonAccess = u8;
/// It must stay as it is. An output may be a view of it.
pub const PELTON_KEPT: PeltonAccess = 0;
/// Nothing reads this buffer after a run that succeeds, so outputs may be written over it, unless another buffer is a
/// view of the same memory. After a run that fails, also by its `flag`, it must be as it was.
pub const PELTON_DONATED: PeltonAccess = 1;
/// Another library may write it later, so no output may be a view of it.
pub const PELTON_SHARED: PeltonAccess = 2;

/// The plugin's context for one device. Like the next three, it is a struct that the plugin defines.
pub enum PeltonDevice {}
/// The plugin with one set of options. All instances share the devices and their buffers.
pub enum PeltonInstance {}
/// Elements on a device, in any layout. They change only if they are donated, or shared with another library.
pub enum PeltonBuffer {}
/// A compiled graph.
pub enum PeltonProgram {}

/// The type of a tensor.
#[repr(C)]
pub struct PeltonType {
    pub size: usize,
    pub dtype: PeltonDType,
    pub rank: usize,
    pub dims: *const i64,
    /// What its elements take in the host's memory, or 0 if a size is unknown.
    pub bytes: usize,
}

/// A named setting of a node. Exactly one of the four pointers is not null.
#[repr(C)]
pub struct PeltonAttribute {
    pub size: usize,
    pub name: *const c_char,
    /// Of the integers, the reals, or the bytes of the text or data.
    pub count: usize,
    pub integers: *const i64,
    pub reals: *const f64,
    pub text: *const c_char,
    pub data: *const u8,
}

/// One operation. Its inputs and outputs are positions in its graph's `values`.
#[repr(C)]
pub struct PeltonNode {
    pub size: usize,
    /// Such as "add" or "matmul". The guide lists them all, with their attributes.
    pub op: *const c_char,
    pub input_count: usize,
    pub inputs: *const usize,
    pub output_count: usize,
    pub outputs: *const usize,
    pub attribute_count: usize,
    pub attributes: *const *const PeltonAttribute,
}

/// Nodes in an order in which they can run. Each value is a graph input or the output of one node. There are no
/// branches or loops: Pelton runs those itself, around such graphs.
#[repr(C)]
pub struct PeltonGraph {
    pub size: usize,
    pub value_count: usize,
    pub values: *const *const PeltonType,
    pub input_count: usize,
    pub inputs: *const usize,
    pub node_count: usize,
    pub nodes: *const *const PeltonNode,
    /// They are distinct outputs of nodes.
    pub output_count: usize,
    pub outputs: *const usize,
    /// The same graph in Pelton's stored format: a key for a cache, and what `Graph::from_bytes` reads in Rust.
    pub encoded_bytes: usize,
    pub encoded: *const u8,
    /// How many symbols its unknown sizes are made of.
    pub symbol_count: usize,
}

/// The options of an instance, sorted by name. Python's True and False are "1" and "0".
#[repr(C)]
pub struct PeltonOptions {
    pub size: usize,
    pub count: usize,
    pub names: *const *const c_char,
    pub values: *const *const c_char,
}

/// One run of a program.
#[repr(C)]
pub struct PeltonRun {
    pub size: usize,
    /// One for each input of the graph. One buffer may appear several times.
    pub inputs: *const *mut PeltonBuffer,
    /// For the plugin to fill with a new buffer for each output. If the run fails, Pelton releases those not null.
    pub outputs: *mut *mut PeltonBuffer,
    /// Left at 0 if the work is done. Otherwise the plugin sets a number for `wait`, never lower than an earlier
    /// one of the device. Later calls may use the outputs at once, so the device must keep their order.
    pub ticket: u64,
    pub host: *mut c_void,
    /// Answers the "host_callback" node with this `function` attribute. It takes and fills row-major elements in the
    /// host's memory. Call it within `run`, on the same thread, and hold no lock: it may call the plugin again. If it
    /// fails, return its status, and the user gets the original error.
    pub call_host: unsafe extern "C" fn(
        host: *mut c_void,
        function: i64,
        arguments: *const *const c_void,
        results: *const *mut c_void,
    ) -> PeltonStatus,
    /// One for each input.
    pub accesses: *const PeltonAccess,
    /// The value of each of the graph's symbols, in the order of their names. Equal values mean equal sizes.
    pub symbols: *const i64,
    /// Calls `visit` with the graph as this run has it, in which every size is known, and gives its status.
    pub with_sizes: unsafe extern "C" fn(
        host: *mut c_void,
        visit: unsafe extern "C" fn(context: *mut c_void, graph: *const PeltonGraph) -> PeltonStatus,
        context: *mut c_void,
    ) -> PeltonStatus,
    /// Left null, or set to a new buffer in which the device notes whether the inputs' values have failed the run.
    /// `run` then need not wait to know that. Pelton gives the buffer to `judge`, and releases it as any other.
    pub flag: *mut PeltonBuffer,
}

/// Where a buffer's elements are, in the terms of DLPack.
#[repr(C)]
pub struct PeltonMemory {
    pub size: usize,
    /// Of the first element.
    pub address: u64,
    /// One for each axis, in elements.
    pub strides: *mut i64,
    /// Whether no other buffer is a view of the same memory.
    pub is_private: bool,
}

/// One step in which the devices of several processes take part.
#[repr(C)]
pub struct PeltonExchange {
    pub size: usize,
    /// "sum", "prod", "max" or "min" for an all-reduce; "all_gather", "reduce_scatter", "broadcast", "reduce", "send"
    /// or "recv".
    pub kind: *const c_char,
    /// The root, or the other end.
    pub rank: usize,
    /// Null for "recv".
    pub operand: *mut PeltonBuffer,
    /// Null for "send".
    pub result_type: *const PeltonType,
    /// For the plugin to set to a new buffer of that type.
    pub result: *mut PeltonBuffer,
    /// As that of a run.
    pub ticket: u64,
}

/// Which field of a `PeltonDatum` holds its value.
pub type PeltonDatumKind = u32;
pub const PELTON_NONE: PeltonDatumKind = 0;
pub const PELTON_INTEGER: PeltonDatumKind = 1;
pub const PELTON_REAL: PeltonDatumKind = 2;
pub const PELTON_TEXT: PeltonDatumKind = 3;

/// Python's None, int, float or str.
#[repr(C)]
pub struct PeltonDatum {
    pub size: usize,
    pub kind: PeltonDatumKind,
    pub integer: i64,
    pub real: f64,
    pub text: *const c_char,
}

/// One call from Python of a named function.
#[repr(C)]
pub struct PeltonCall {
    pub size: usize,
    pub argument_count: usize,
    pub arguments: *const *const PeltonDatum,
    pub host: *mut c_void,
    /// Copies the result or, if `name` is not null, one item of a result that is a dict.
    pub give: unsafe extern "C" fn(host: *mut c_void, name: *const c_char, datum: *const PeltonDatum),
}

/// A function that the plugin adds for Python.
#[repr(C)]
pub struct PeltonFunction {
    pub size: usize,
    pub name: *const c_char,
    pub call: Option<
        unsafe extern "C" fn(instance: *mut PeltonInstance, call: *const PeltonCall, why: *mut c_char) -> PeltonStatus,
    >,
}

/// All that a plugin offers. Functions marked optional may be null.
#[repr(C)]
pub struct PeltonPlugin {
    pub size: usize,
    /// `PELTON_ABI_VERSION`
    pub abi_version: u32,
    /// Of this build: major, minor and patch. Of several builds, the newest that starts is taken.
    pub version: [u32; 3],
    /// Among the available providers, a higher one is listed first. The CPU's is 0, and it comes after its equals.
    pub priority: i32,

    /// The first call. It checks the driver and counts the devices. After a failure, nothing else is called.
    pub start: Option<unsafe extern "C" fn(device_count: *mut usize, why: *mut c_char) -> PeltonStatus>,
    /// Optional. The last call, after all else has been released. No thread of the plugin may outlive it.
    pub stop: Option<unsafe extern "C" fn()>,
    /// Optional. The first call in the child of a fork. If it is null or fails, the child never calls the plugin
    /// again, not even to release anything, and gives `why` to whoever uses it.
    pub after_fork: Option<unsafe extern "C" fn(why: *mut c_char) -> PeltonStatus>,

    /// Optional. Names the hardware, for people.
    pub describe_device: Option<unsafe extern "C" fn(index: usize, text: *mut c_char)>,
    /// Called when a device is first used, and not again unless it fails.
    pub open_device:
        Option<unsafe extern "C" fn(index: usize, device: *mut *mut PeltonDevice, why: *mut c_char) -> PeltonStatus>,
    pub close_device: Option<unsafe extern "C" fn(device: *mut PeltonDevice)>,

    /// Optional. Options with equal keys share an instance, and an empty key shares with none. Without this function,
    /// equal options share.
    pub sharing_key:
        Option<unsafe extern "C" fn(options: *const PeltonOptions, key: *mut c_char, why: *mut c_char) -> PeltonStatus>,
    pub create_instance: Option<
        unsafe extern "C" fn(
            options: *const PeltonOptions,
            instance: *mut *mut PeltonInstance,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    pub destroy_instance: Option<unsafe extern "C" fn(instance: *mut PeltonInstance)>,

    /// Copies `ty->bytes` of row-major elements into a new buffer.
    pub upload: Option<
        unsafe extern "C" fn(
            device: *mut PeltonDevice,
            ty: *const PeltonType,
            elements: *const c_void,
            buffer: *mut *mut PeltonBuffer,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// The inverse of `upload`. It returns when the elements are there.
    pub download: Option<
        unsafe extern "C" fn(
            device: *mut PeltonDevice,
            buffer: *mut PeltonBuffer,
            elements: *mut c_void,
            bytes: usize,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// Unfinished runs may still be using the buffer.
    pub release_buffer: Option<unsafe extern "C" fn(device: *mut PeltonDevice, buffer: *mut PeltonBuffer)>,
    /// Optional. Gives back the memory that is kept for reuse.
    pub empty_cache: Option<unsafe extern "C" fn(device: *mut PeltonDevice)>,

    /// Whether the only node of the graph can be compiled, whatever its unknown sizes turn out to be. Answer false
    /// for an operation, a dtype or an attribute that the plugin has never heard of.
    pub supports: Option<
        unsafe extern "C" fn(
            instance: *mut PeltonInstance,
            device: *mut PeltonDevice,
            graph: *const PeltonGraph,
        ) -> bool,
    >,
    /// All nodes of the graph are supported. All its sizes are known, unless the plugin `binds_sizes`.
    pub compile: Option<
        unsafe extern "C" fn(
            instance: *mut PeltonInstance,
            device: *mut PeltonDevice,
            graph: *const PeltonGraph,
            program: *mut *mut PeltonProgram,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// Unfinished runs may still be using the program.
    pub release_program: Option<unsafe extern "C" fn(program: *mut PeltonProgram)>,
    /// It may return before the work is done. A failure that the inputs' values cause comes from it, or from `judge`.
    pub run: Option<
        unsafe extern "C" fn(program: *mut PeltonProgram, run: *mut PeltonRun, why: *mut c_char) -> PeltonStatus,
    >,
    /// Optional if no run gives a ticket. Starts any work that is held back, and waits for at most `nanoseconds` until
    /// all runs up to the ticket are done.
    pub wait: Option<
        unsafe extern "C" fn(
            device: *mut PeltonDevice,
            ticket: u64,
            nanoseconds: u64,
            is_done: *mut bool,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,

    pub function_count: usize,
    pub functions: *const *const PeltonFunction,

    /// Optional if no run gives a flag. Waits for the flag, and gives the failure that it notes.
    pub judge: Option<
        unsafe extern "C" fn(device: *mut PeltonDevice, flag: *mut PeltonBuffer, why: *mut c_char) -> PeltonStatus,
    >,
    /// Optional. Copies a buffer of this plugin's to another of its devices, or to the same. If `*target` is null, it
    /// sets that to a new buffer. Otherwise that is a shared, row-major buffer of the same type, which it fills.
    /// It may set two `tickets` as a run does: those of `from` and of `to`. After `PELTON_UNSUPPORTED`, Pelton copies
    /// through the host.
    pub copy: Option<
        unsafe extern "C" fn(
            from: *mut PeltonDevice,
            source: *mut PeltonBuffer,
            to: *mut PeltonDevice,
            target: *mut *mut PeltonBuffer,
            tickets: *mut u64,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// Optional. Tells where a buffer is, so that another library can use it. Unless `stream` is -1, it also makes
    /// that stream, as DLPack numbers it, wait for all runs so far.
    pub export_memory: Option<
        unsafe extern "C" fn(
            device: *mut PeltonDevice,
            buffer: *mut PeltonBuffer,
            stream: i64,
            memory: *mut PeltonMemory,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// Optional. Makes a buffer in another library's memory, which Pelton keeps until the runs that use it are done.
    pub import_memory: Option<
        unsafe extern "C" fn(
            device: *mut PeltonDevice,
            ty: *const PeltonType,
            memory: *const PeltonMemory,
            buffer: *mut *mut PeltonBuffer,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// Optional. All ranks make their calls in the same order, once the plugin's function "join" has connected them.
    pub exchange: Option<
        unsafe extern "C" fn(
            device: *mut PeltonDevice,
            exchange: *mut PeltonExchange,
            why: *mut c_char,
        ) -> PeltonStatus,
    >,
    /// Whether `compile` takes a graph with unknown sizes, to which each run gives values. Otherwise Pelton compiles
    /// again for each set of sizes.
    pub binds_sizes: bool,
}

/// The one function that a plugin exports, by default as `pelton_plugin`. It only returns the table, which lasts until
/// the library is unloaded.
pub type PeltonEntry = Option<unsafe extern "C" fn() -> *const PeltonPlugin>;
