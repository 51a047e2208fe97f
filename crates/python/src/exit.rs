//! The end of the interpreter, while other threads are still at work or a late error is unseen.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pelton_ir::Error;
use pelton_runtime::fork;
use pyo3::prelude::*;

use crate::error::Result;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Lets the queued callbacks run, and refuses later ones: no thread of ours may enter an interpreter that is ending.
#[pyfunction]
pub fn finish_callbacks() -> Result<()> {
    let drained = fork::close_gate_to_exit();
    IS_EXITING.store(true, SeqCst);
    fork::open_gate();
    Ok(drained.map(drop).map_err(Error::from)?)
}

/// Waits for the queued work, which may yet fail, and raises the first late error that nobody has seen.
#[pyfunction]
pub fn raise_unseen_at_exit() -> Result<()> {
    pelton_device::devices().iter().try_for_each(|device| device.stream().wait_patiently())?;
    Ok(pelton_device::raise_unseen()?)
}

/// Makes the process's status 1 once the interpreter has ended in its usual way, and so has flushed its files. Only glibc
/// tells an exit handler the status, so only there is a program's own failing status kept.
#[pyfunction]
#[expect(unsafe_code, reason = "neither Python nor Rust lets an exit handler set the status")]
pub fn fail_at_exit() {
    unsafe extern "C" {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
        fn atexit(handler: extern "C" fn()) -> c_int;
        fn fflush(stream: *mut c_void) -> c_int;
        fn _exit(status: c_int) -> !;
    }

    extern "C" fn fail(status: c_int, _: *mut c_void) {
        if status == 0 {
            // SAFETY: a null stream means all of them, and the process is ending anyway.
            unsafe {
                fflush(std::ptr::null_mut());
                _exit(1)
            }
        }
    }

    // SAFETY: Python never unloads an extension, so the handler stays.
    unsafe {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        on_exit(fail, std::ptr::null_mut());
        #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
        atexit({
            extern "C" fn handler() {
                fail(0, std::ptr::null_mut());
            }
            handler
        });
    }
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// Before 3.14, an ending interpreter calls `pthread_exit` in any thread that asks for the GIL. With glibc that unwinds
/// the stack, which aborts the process at the first frame of Rust. This makes the thread sleep instead, as 3.14 does.
#[inline]
pub fn protect_thread() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::protect_thread();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "glibc has no other hook")]
mod glibc {
    use std::ffi::{c_int, c_void};

    /// `struct _pthread_cleanup_buffer`. One that is not on the stack is run before any frame is unwound.
    type Buffer = [usize; 4];

    unsafe extern "C" {
        fn _pthread_cleanup_push(buffer: *mut Buffer, routine: extern "C" fn(*mut c_void), argument: *mut c_void);
        fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
    }

    extern "C" fn sleep_if_python_has_ended(_: *mut c_void) {
        // SAFETY: it may be called at any time.
        while unsafe { pyo3::ffi::Py_IsInitialized() } == 0 {
            std::thread::sleep(std::time::Duration::MAX);
        }
    }

    struct Handler(*mut Buffer);

    impl Handler {
        fn new() -> Self {
            let buffer = Box::into_raw(Box::default());
            // SAFETY: the buffer lives until it is popped.
            unsafe { _pthread_cleanup_push(buffer, sleep_if_python_has_ended, std::ptr::null_mut()) };
            Self(buffer)
        }
    }

    impl Drop for Handler {
        fn drop(&mut self) {
            // SAFETY: `new` pushed it on this thread, whose later handlers have gone with their frames.
            unsafe {
                _pthread_cleanup_pop(self.0, 0);
                drop(Box::from_raw(self.0));
            }
        }
    }

    #[inline]
    pub fn protect_thread() {
        thread_local!(static HANDLER: Handler = Handler::new());
        let _ = HANDLER.try_with(|_| ());
    }
}
