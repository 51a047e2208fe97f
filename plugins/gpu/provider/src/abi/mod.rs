//! The table that Pelton loads, and all the code that handles its pointers.
//!
//! Every function here relies on the rules of `pelton_plugin.h`: what Pelton passes is valid during the call, and a
//! handle is one that this plugin made and that has not been released.

mod foreign;
mod functions;
mod life;
mod work;

use pelton_abi::{PELTON_ABI_VERSION, PeltonPlugin};

use self::foreign::Shared;

const fn version_part(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("Cargo gives digits"),
    }
}

static PLUGIN: Shared<PeltonPlugin> = Shared(PeltonPlugin {
    size: size_of::<PeltonPlugin>(),
    abi_version: PELTON_ABI_VERSION,
    version: [
        version_part(env!("CARGO_PKG_VERSION_MAJOR")),
        version_part(env!("CARGO_PKG_VERSION_MINOR")),
        version_part(env!("CARGO_PKG_VERSION_PATCH")),
    ],
    priority: 10,
    start: Some(life::start),
    stop: Some(life::stop),
    after_fork: Some(life::after_fork),
    describe_device: Some(life::describe_device),
    open_device: Some(life::open_device),
    close_device: Some(life::close_device),
    sharing_key: None,
    create_instance: Some(life::create_instance),
    destroy_instance: Some(life::destroy_instance),
    upload: Some(work::upload),
    download: Some(work::download),
    release_buffer: Some(work::release_buffer),
    empty_cache: Some(work::empty_cache),
    supports: Some(work::supports),
    compile: Some(work::compile),
    release_program: Some(work::release_program),
    run: Some(work::run),
    wait: Some(work::wait),
    function_count: functions::ALL.0.len(),
    functions: functions::ALL.0.as_ptr(),
});

#[unsafe(no_mangle)]
extern "C" fn pelton_plugin() -> *const PeltonPlugin {
    &PLUGIN.0
}
