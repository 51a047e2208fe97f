//! The table that Pelton loads, and all the code that handles its pointers.
//!
//! Every function here relies on the rules of `pelton_plugin.h`: what Pelton passes is valid during the call, and a
//! handle is one that this plugin made and that has not been released.

mod buffers;
mod foreign;
mod functions;
mod life;
mod work;

use std::sync::OnceLock;

use pelton_abi::{PELTON_ABI_VERSION, PeltonPlugin};

use self::foreign::Shared;
pub use self::functions::{Answer, Datum, Function};
use crate::Backend;

/// What a plugin's entry function returns. A library has one backend.
pub fn table<B: Backend>() -> *const PeltonPlugin {
    static TABLE: OnceLock<Shared<PeltonPlugin>> = OnceLock::new();
    let version = [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    let table = TABLE.get_or_init(|| {
        let functions = functions::all::<B>();
        Shared(PeltonPlugin {
            size: size_of::<PeltonPlugin>(),
            abi_version: PELTON_ABI_VERSION,
            version: version.map(|digits| digits.parse().unwrap_or_default()),
            priority: B::PRIORITY,
            start: Some(life::start::<B>),
            stop: Some(life::stop),
            after_fork: Some(life::after_fork),
            describe_device: Some(life::describe_device::<B>),
            open_device: Some(life::open_device::<B>),
            close_device: Some(life::close_device::<B>),
            sharing_key: None,
            create_instance: Some(life::create_instance::<B>),
            destroy_instance: Some(life::destroy_instance::<B>),
            upload: Some(buffers::upload::<B>),
            download: Some(buffers::download::<B>),
            release_buffer: Some(buffers::release::<B>),
            empty_cache: Some(buffers::empty_cache::<B>),
            supports: Some(work::supports::<B>),
            compile: Some(work::compile::<B>),
            release_program: Some(work::release_program::<B>),
            run: Some(work::run::<B>),
            wait: Some(work::wait::<B>),
            function_count: functions.len(),
            functions: functions.as_ptr(),
            judge: Some(work::judge::<B>),
            copy: B::HAS_ADDRESSES.then_some(buffers::copy::<B>),
            export_memory: B::HAS_ADDRESSES.then_some(buffers::export_memory::<B>),
            import_memory: B::HAS_ADDRESSES.then_some(buffers::import_memory::<B>),
            exchange: B::HAS_ADDRESSES.then_some(buffers::exchange::<B>),
            binds_sizes: true,
        })
    });
    &table.0
}
