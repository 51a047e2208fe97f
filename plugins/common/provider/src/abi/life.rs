//! The life of the plugin, its devices and its instances.

use std::any::Any;
use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pelton_abi::{PeltonDevice, PeltonInstance, PeltonOptions, PeltonStatus};
use pelton_ir::{Error, Result, ensure, error};

use super::foreign::{Text, handle, items, quietly, read_text, release, value};
use crate::{Backend, Registry, lock};

/// The library may be registered under several names, each of which starts and stops it.
static STARTED: Mutex<(usize, Option<Arc<dyn Any + Send + Sync>>)> = Mutex::new((0, None));
/// The process that has loaded the drivers, or 0. A child must not even take the lock, which may have been held.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn registry<B: Backend>() -> Result<Arc<Registry<B>>> {
    lock(&STARTED)
        .1
        .clone()
        .and_then(|it| it.downcast().ok())
        .ok_or_else(|| error!(Runtime, "the plugin has not started"))
}

fn forked() -> Error {
    error!(
        Runtime,
        "the GPU cannot be used after a fork, as its driver belongs to the parent process; start the process with \
         multiprocessing's \"spawn\" method"
    )
}

pub unsafe extern "C" fn start<B: Backend>(device_count: *mut usize, why: *mut c_char) -> PeltonStatus {
    // SAFETY: both are valid during the call.
    let (device_count, why) = unsafe { (&mut *device_count, Text::at(why)) };
    why.report(|| {
        let process = std::process::id();
        match OWNER.compare_exchange(0, process, Relaxed, Relaxed) {
            // The hook is this library's own. Panics are reported as errors, so they need no printing.
            Ok(_) => std::panic::set_hook(Box::new(|_| {})),
            Err(owner) if owner != process => return Err(forked()),
            Err(_) => {}
        }
        let mut started = lock(&STARTED);
        if started.0 == 0 {
            started.1 = Some(Arc::new(Registry::<B>::discover()?));
        }
        started.0 += 1;
        drop(started);
        registry::<B>().map(|registry| *device_count = registry.count())
    })
}

pub extern "C" fn stop() {
    quietly(|| {
        let mut started = lock(&STARTED);
        started.0 -= 1;
        if started.0 == 0 {
            started.1 = None;
        }
    });
}

pub unsafe extern "C" fn after_fork(why: *mut c_char) -> PeltonStatus {
    skip_exit_handlers();
    // SAFETY: it is valid during the call.
    unsafe { Text::at(why) }.report(|| Err(forked()))
}

/// At exit, a driver waits for its threads, which a fork's child does not have. So the child ends before that: the
/// handler that is registered last runs first.
fn skip_exit_handlers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_int, c_void};
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn leave(status: c_int, _: *mut c_void) {
            // SAFETY: flushing null flushes every stream.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(status)
            }
        }
        // SAFETY: the library stays loaded, and so does the handler.
        unsafe { on_exit(leave, std::ptr::null_mut()) };
    }
}

pub unsafe extern "C" fn describe_device<B: Backend>(index: usize, text: *mut c_char) {
    let describe = || registry::<B>().and_then(|registry| registry.adapter(index).map(B::describe));
    // SAFETY: it is valid during the call.
    unsafe { Text::at(text) }.write(&quietly(|| describe().unwrap_or_default()));
}

pub unsafe extern "C" fn open_device<B: Backend>(
    index: usize,
    device: *mut *mut PeltonDevice,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: both are valid during the call.
    let (device, why) = unsafe { (&mut *device, Text::at(why)) };
    why.report(|| registry::<B>()?.context(index).map(|context| *device = handle::<B, _>(context)))
}

pub unsafe extern "C" fn close_device<B: Backend>(device: *mut PeltonDevice) {
    // SAFETY: this is the last use of a live handle.
    unsafe {
        let context = value::<B, _>(device);
        quietly(|| _ = context.backend().wait(context.backend().ticket(), None).and_then(|_| context.pool.empty()));
        release::<B, _>(device);
    }
}

pub unsafe extern "C" fn create_instance<B: Backend>(
    options: *const PeltonOptions,
    instance: *mut *mut PeltonInstance,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: all three are valid during the call, and the options have so many names and values.
    unsafe {
        let (PeltonOptions { count, names, values, .. }, instance) = (&*options, &mut *instance);
        let [names, values] = [names, values].map(|&texts| items(texts, *count).iter().map(|&text| read_text(text)));
        Text::at(why).report(|| {
            let mut options = B::Options::default();
            for (name, value) in names.zip(values) {
                // Pelton itself picks the device.
                if name == "device_id" {
                    ensure!(
                        value.parse::<usize>().is_ok(),
                        Value,
                        "the option device_id must be an integer, not '{value}'"
                    );
                } else {
                    B::set_option(&mut options, &name, &value)?;
                }
            }
            *instance = handle::<B, _>(Arc::new(options));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn destroy_instance<B: Backend>(instance: *mut PeltonInstance) {
    // SAFETY: this is the last use of a live handle.
    unsafe { release::<B, _>(instance) }
}
