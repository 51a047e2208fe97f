//! The life of the plugin, its devices and its instances.

use std::ffi::c_char;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use pelton_abi::{PeltonDevice, PeltonInstance, PeltonOptions, PeltonStatus};
use pelton_ir::{Error, Result, error};

use super::foreign::{Handle, Text, items, quietly, read_text};
use crate::adapters::{Adapter, discover};
use crate::context::Context;
use crate::lock;
use crate::options::Options;

/// The library may be registered under several names, each of which starts and stops it.
struct Driver {
    starts: usize,
    adapters: Vec<Adapter>,
}

static DRIVER: Mutex<Driver> = Mutex::new(Driver { starts: 0, adapters: Vec::new() });
/// The process that has loaded the drivers, or 0. A child must not even take the lock, which may have been held.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn adapter(index: usize) -> Result<Adapter> {
    let adapters = &lock(&DRIVER).adapters;
    adapters.get(index).cloned().ok_or_else(|| error!(Index, "there is no GPU {index}; there are {}", adapters.len()))
}

fn forked() -> Error {
    error!(
        Runtime,
        "the GPU cannot be used after a fork, as its driver belongs to the parent process; start the process with \
         multiprocessing's \"spawn\" method"
    )
}

pub unsafe extern "C" fn start(device_count: *mut usize, why: *mut c_char) -> PeltonStatus {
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
        let mut driver = lock(&DRIVER);
        if driver.starts == 0 {
            driver.adapters = discover()?;
        }
        driver.starts += 1;
        *device_count = driver.adapters.len();
        Ok(())
    })
}

pub extern "C" fn stop() {
    quietly(|| {
        let mut driver = lock(&DRIVER);
        driver.starts -= 1;
        if driver.starts == 0 {
            driver.adapters = Vec::new();
        }
    });
}

pub unsafe extern "C" fn after_fork(why: *mut c_char) -> PeltonStatus {
    // SAFETY: it is valid during the call.
    unsafe { Text::at(why) }.report(|| Err(forked()))
}

pub unsafe extern "C" fn describe_device(index: usize, text: *mut c_char) {
    let describe = |adapter: Adapter| format!("{} ({}, {})", adapter.info.name, adapter.kind(), adapter.info.backend);
    // SAFETY: it is valid during the call.
    unsafe { Text::at(text) }.write(&quietly(|| adapter(index).map(describe).unwrap_or_default()));
}

pub unsafe extern "C" fn open_device(index: usize, device: *mut *mut PeltonDevice, why: *mut c_char) -> PeltonStatus {
    // SAFETY: both are valid during the call.
    let (device, why) = unsafe { (&mut *device, Text::at(why)) };
    why.report(|| Context::open(&adapter(index)?).map(|context| *device = Handle::of(Arc::new(context))))
}

pub unsafe extern "C" fn close_device(device: *mut PeltonDevice) {
    // SAFETY: this is the last use of a live handle.
    unsafe {
        let context = Handle::value(device);
        quietly(|| _ = context.empty_cache());
        Handle::release(device);
    }
}

pub unsafe extern "C" fn create_instance(
    options: *const PeltonOptions,
    instance: *mut *mut PeltonInstance,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: all three are valid during the call, and the options have so many names and values.
    unsafe {
        let (PeltonOptions { count, names, values, .. }, instance) = (&*options, &mut *instance);
        let [names, values] = [names, values].map(|&texts| items(texts, *count).iter().map(|&text| read_text(text)));
        Text::at(why).report(|| Options::parse(names.zip(values)).map(|options| *instance = Handle::of(options)))
    }
}

pub unsafe extern "C" fn destroy_instance(instance: *mut PeltonInstance) {
    // SAFETY: this is the last use of a live handle.
    unsafe { Handle::release(instance) }
}
