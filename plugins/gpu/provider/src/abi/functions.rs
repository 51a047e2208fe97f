//! The functions that Python can call. Each takes the number of a device, and gives a dict.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use pelton_abi::{PELTON_INTEGER, PELTON_TEXT, PeltonCall, PeltonDatum, PeltonFunction, PeltonInstance, PeltonStatus};
use pelton_ir::bail;

use super::foreign::{Shared, Text, items};
use super::life::adapter;
use crate::adapters::Adapter;

pub static ALL: Shared<[*const PeltonFunction; 2]> = Shared([
    &PeltonFunction { size: size_of::<PeltonFunction>(), name: c"adapter_info".as_ptr(), call: Some(adapter_info) },
    &PeltonFunction { size: size_of::<PeltonFunction>(), name: c"stats".as_ptr(), call: Some(stats) },
]);

enum Item {
    Number(u64),
    Words(String),
}

unsafe extern "C" fn adapter_info(_: *mut PeltonInstance, call: *const PeltonCall, why: *mut c_char) -> PeltonStatus {
    let describe = |adapter: &Adapter| {
        let (info, limits) = (&adapter.info, adapter.limits());
        vec![
            (c"name", Item::Words(info.name.clone())),
            (c"kind", Item::Words(adapter.kind().into())),
            (c"backend", Item::Words(info.backend.to_string())),
            (c"driver", Item::Words(format!("{} {}", info.driver, info.driver_info).trim().into())),
            (c"max_buffer_bytes", Item::Number(adapter.handle.limits().max_buffer_size)),
            (c"max_binding_bytes", Item::Number(limits.binding_bytes as u64)),
            (c"max_bindings", Item::Number(limits.bindings as u64)),
            (c"max_workgroups", Item::Number(limits.workgroups as u64)),
        ]
    };
    // SAFETY: both are valid during the call.
    unsafe { answer(call, why, describe) }
}

unsafe extern "C" fn stats(_: *mut PeltonInstance, call: *const PeltonCall, why: *mut c_char) -> PeltonStatus {
    let count = |Adapter { counters, .. }: &Adapter| {
        let counters = [
            (c"submissions", &counters.submissions),
            (c"dispatches", &counters.dispatches),
            (c"pipelines", &counters.pipelines),
            (c"uploads", &counters.uploads),
            (c"downloads", &counters.downloads),
            (c"live_bytes", &counters.live_bytes),
            (c"pooled_bytes", &counters.pooled_bytes),
            (c"pool_hits", &counters.pool_hits),
        ];
        counters.map(|(name, counter)| (name, Item::Number(counter.get()))).into()
    };
    // SAFETY: both are valid during the call.
    unsafe { answer(call, why, count) }
}

/// # Safety
/// The pointers are those that Pelton has passed to a function.
unsafe fn answer(
    call: *const PeltonCall,
    why: *mut c_char,
    dict: impl FnOnce(&Adapter) -> Vec<(&'static CStr, Item)>,
) -> PeltonStatus {
    // SAFETY: as the caller promises.
    let (call, why) = unsafe { (&*call, Text::at(why)) };
    why.report(|| {
        // SAFETY: the call has so many valid arguments.
        let arguments: Vec<_> = unsafe { items(call.arguments, call.argument_count).iter().map(|&at| &*at).collect() };
        let [&PeltonDatum { kind: PELTON_INTEGER, integer: index @ 0.., .. }] = arguments[..] else {
            bail!(Value, "takes one argument, the number of a GPU");
        };
        for (name, item) in dict(&adapter(index as usize)?) {
            let (kind, integer, text) = match item {
                Item::Number(number) => (PELTON_INTEGER, number.try_into().unwrap_or(i64::MAX), None),
                Item::Words(words) => (PELTON_TEXT, 0, Some(CString::new(words).unwrap_or_default())),
            };
            let text = text.as_deref().map_or(ptr::null(), CStr::as_ptr);
            let datum = PeltonDatum { size: size_of::<PeltonDatum>(), kind, integer, real: 0.0, text };
            // SAFETY: the host copies the name and the datum before it returns.
            unsafe { (call.give)(call.host, name.as_ptr(), &datum) };
        }
        Ok(())
    })
}
