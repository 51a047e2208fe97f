//! Compiles a kernel for the host, and runs its blocks one by one. The threads of a block are fibres, which take turns
//! from one barrier to the next.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::process::Command;
use std::{env, fs, ptr};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use libloading::Library;
use pelton_ir::{Error, Result, ensure, error};

pub const SHIM: &str = include_str!("shim.h");
const STACK_BYTES: usize = 1 << 16;

#[repr(C)]
pub struct Argument {
    pub start: *mut u8,
    pub bytes: u64,
    /// Set by the kernel, from the pointer's type.
    pub is_written: bool,
}

#[repr(C)]
struct Launch {
    arguments: *mut Argument,
    words: *const u32,
    argument_count: u32,
    word_count: u32,
    block: u32,
    thread: u32,
    barrier: extern "C" fn(),
    fault: *const c_char,
}

pub struct Kernel {
    thread: unsafe extern "C" fn(*mut Launch),
    has_barriers: bool,
    _library: Library,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Runtime, "the emulator cannot build a kernel: {cause}")
}

pub fn compile(source: &str) -> Result<Vec<u8>> {
    let name =
        source.split_once(") pelton_").and_then(|(_, rest)| rest.split_once('(')).expect("a source has a kernel").0;
    let has_barriers = source.contains("workgroupBarrier()");
    let entry = format!(
        "#pragma GCC visibility push(default)
        extern \"C\" void run_thread(Launch *given) {{ invoke(pelton_{name}, given); }}
        extern \"C\" const bool has_barriers = {has_barriers};"
    );
    let folder = tempfile::tempdir().map_err(failed)?;
    let (input, output) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
    fs::write(&input, [SHIM, source, &entry].concat()).map_err(failed)?;
    // Only the kernels that work in tiles run for longer than it takes to optimize them.
    let level = if matches!(name, "product" | "attention") { "-O1" } else { "-O0" };
    let options =
        ["-std=c++17", "-march=native", "-ffp-contract=off", "-fvisibility=hidden", "-fno-exceptions", "-w", "-pipe"];
    let mut command = Command::new(env::var_os("CXX").unwrap_or_else(|| "g++".into()));
    command
        .arg(level)
        .args(options)
        .args(["-shared", "-fPIC", "-nostdlib", "-o"])
        .args([&output, &input])
        .args(["-lm", "-lgcc"]);
    let done = command.output().map_err(failed)?;
    if !done.status.success() {
        let errors = String::from_utf8_lossy(&done.stderr);
        return Err(failed(
            errors.lines().filter(|line| line.contains("error") || line.contains(" | ")).collect::<Vec<_>>().join("\n"),
        ));
    }
    fs::read(output).map_err(failed)
}

thread_local!(static FIBRE: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) });

extern "C" fn barrier() {
    let fibre = FIBRE.get();
    // SAFETY: only a fibre meets a barrier, and it has left its yielder there.
    unsafe { (*fibre).suspend(()) };
    FIBRE.set(fibre);
}

impl Kernel {
    /// # Safety
    /// The image came from [`compile`].
    pub unsafe fn load(image: &[u8]) -> Result<Self> {
        let file = tempfile::Builder::new().rand_bytes(16).tempfile().map_err(failed)?;
        fs::write(&file, image).map_err(failed)?;
        // SAFETY: as the caller promises.
        unsafe {
            let library = Library::new(file.path()).map_err(failed)?;
            let (thread, has_barriers) = (
                *library.get(b"run_thread").map_err(failed)?,
                **library.get::<*const bool>(b"has_barriers").map_err(failed)?,
            );
            Ok(Self { thread, has_barriers, _library: library })
        }
    }

    /// Blocks and threads run in an order of their own, so that a kernel which relies on theirs goes wrong.
    ///
    /// # Safety
    /// The arguments are memory that nothing else uses meanwhile, and no other thread is running a kernel.
    pub unsafe fn run(&self, blocks: u32, threads: u32, arguments: &mut [Argument], words: &[u32]) -> Result<()> {
        ensure!(
            (1..1 << 31).contains(&blocks) && (1..=1024).contains(&threads),
            Runtime,
            "no GPU runs {blocks} blocks of {threads} threads"
        );
        let (argument_count, word_count) = (arguments.len() as u32, words.len() as u32);
        let (arguments, words) = (arguments.as_mut_ptr(), words.as_ptr());
        let mut launch =
            Launch { arguments, words, argument_count, word_count, block: 0, thread: 0, barrier, fault: ptr::null() };
        let (launch, function) = (&raw mut launch, self.thread);
        // SAFETY: the launch outlives every thread, and a thread reads its numbers before it first gives way.
        let run = move |block, thread| unsafe {
            ((*launch).block, (*launch).thread) = (block, thread);
            function(launch);
        };
        thread_local!(static STACKS: Cell<Vec<DefaultStack>> = Cell::default());
        let mut stacks = STACKS.take();
        for block in (0..blocks).rev() {
            let order = (0..threads).map(|turn| if block % 2 == 0 { threads - 1 - turn } else { turn });
            if !self.has_barriers {
                order.for_each(|thread| run(block, thread));
                continue;
            }
            let fibre = |thread| {
                let stack = stacks.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok).map_err(failed)?;
                Ok(Coroutine::with_stack(stack, move |yielder: &Yielder<(), ()>, ()| {
                    FIBRE.set(yielder);
                    run(block, thread);
                }))
            };
            let mut fibres = order.map(fibre).collect::<Result<Vec<_>>>()?;
            loop {
                let waiting = fibres
                    .iter_mut()
                    .map(|it| it.resume(()))
                    .filter(|it| matches!(it, CoroutineResult::Yield(())))
                    .count();
                if waiting == 0 {
                    break;
                }
                if waiting < fibres.len() {
                    // The waiting fibres cannot be unwound through the kernel.
                    std::mem::forget(fibres);
                    return Err(error!(Runtime, "only {waiting} of {threads} threads reach a barrier"));
                }
                fibres.reverse();
            }
            stacks.extend(fibres.into_iter().map(Coroutine::into_stack));
        }
        STACKS.set(stacks);
        // SAFETY: a fault is a static text of the kernel's.
        let fault = unsafe { (!(*launch).fault.is_null()).then(|| CStr::from_ptr((*launch).fault)) };
        fault.map_or(Ok(()), |fault| Err(error!(Runtime, "in a kernel, {}", fault.to_string_lossy())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs two threads on two words.
    fn run(body: &str) -> Result<[u32; 2]> {
        let head = "#define workgroupBarrier __syncthreads\nstruct Words { unsigned word; };\nvoid __launch_bounds__(2) pelton_test";
        let source =
            format!("{head}(Global<unsigned> data, const Words) {{ unsigned thread = threadIdx.x; {body} }}\n");
        let mut data = [0u32; 2];
        let mut arguments = [Argument { start: data.as_mut_ptr().cast(), bytes: 8, is_written: false }];
        // SAFETY: each test has a library of its own, and the data outlives the run.
        unsafe { Kernel::load(&compile(&source)?)?.run(1, 2, &mut arguments, &[0]) }.map(|()| data)
    }

    #[test]
    fn threads_meet_at_a_barrier() {
        let body = "__shared__ unsigned both[2]; both[thread] = thread + 5; workgroupBarrier(); data[thread] = both[1 - thread];";
        assert_eq!(run(body).unwrap(), [6, 5]);
    }

    #[test]
    fn faults_are_reported() {
        assert!(run("data[thread + 1] = 1;").unwrap_err().to_string().contains("out of bounds"));
        assert!(run("if (thread) workgroupBarrier();").unwrap_err().to_string().contains("reach a barrier"));
    }
}
