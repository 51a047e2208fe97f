//! The functions that Python can call.

use std::ffi::{CStr, CString, c_char};
use std::ptr;

use pelton_abi::{PELTON_INTEGER, PELTON_TEXT, PeltonCall, PeltonDatum, PeltonFunction, PeltonInstance, PeltonStatus};
use pelton_ir::{Result, bail};

use super::foreign::{Text, items, read_text};
use super::life::registry;
use crate::{Backend, Registry};

pub enum Datum {
    Number(u64),
    Text(String),
    /// An argument that no function takes.
    Other,
}

impl Datum {
    /// The argument of a function that takes only the number of a device.
    pub fn device(arguments: &[Self]) -> Result<usize> {
        let [Self::Number(index)] = arguments else { bail!(Value, "takes one argument, the number of a GPU") };
        Ok(*index as usize)
    }
}

/// The items of a dict, or one value with an empty name.
pub type Answer = Vec<(&'static str, Datum)>;

pub struct Function<B: Backend> {
    pub name: &'static CStr,
    pub call: fn(&Registry<B>, &[Datum]) -> Result<Answer>,
}

fn stats<B: Backend>(registry: &Registry<B>, arguments: &[Datum]) -> Result<Answer> {
    let counters = registry.counters(Datum::device(arguments)?)?;
    Ok(counters.all().into_iter().map(|(name, count)| (name, Datum::Number(count))).collect())
}

pub fn all<B: Backend>() -> &'static [*const PeltonFunction] {
    // The interface passes no context, so each place in the list needs a C function of its own.
    let calls = [call::<B, 0>, call::<B, 1>, call::<B, 2>, call::<B, 3>, call::<B, 4>];
    assert!(B::FUNCTIONS.len() < calls.len());
    let names = [c"stats"].into_iter().chain(B::FUNCTIONS.iter().map(|function| function.name));
    let entry = |(name, call): (&CStr, _)| {
        Box::into_raw(Box::new(PeltonFunction {
            size: size_of::<PeltonFunction>(),
            name: name.as_ptr(),
            call: Some(call),
        }))
        .cast_const()
    };
    names.zip(calls).map(entry).collect::<Vec<_>>().leak()
}

unsafe extern "C" fn call<B: Backend, const PLACE: usize>(
    _: *mut PeltonInstance,
    call: *const PeltonCall,
    why: *mut c_char,
) -> PeltonStatus {
    // SAFETY: both are valid during the call.
    let (call, why) = unsafe { (&*call, Text::at(why)) };
    why.report(|| {
        // SAFETY: the call has so many valid arguments.
        let arguments = unsafe { items(call.arguments, call.argument_count) }.iter().map(|&at| unsafe {
            match *at {
                PeltonDatum { kind: PELTON_INTEGER, integer: number @ 0.., .. } => Datum::Number(number as u64),
                PeltonDatum { kind: PELTON_TEXT, text, .. } => Datum::Text(read_text(text)),
                _ => Datum::Other,
            }
        });
        let function = PLACE.checked_sub(1).map_or(stats::<B> as fn(&_, &_) -> _, |at| B::FUNCTIONS[at].call);
        for (name, datum) in function(&*registry::<B>()?, &arguments.collect::<Vec<_>>())? {
            let (kind, integer, text) = match datum {
                Datum::Number(number) => (PELTON_INTEGER, number.try_into().unwrap_or(i64::MAX), None),
                Datum::Text(text) => (PELTON_TEXT, 0, CString::new(text).ok()),
                Datum::Other => continue,
            };
            let name = CString::new(name).ok().filter(|name| !name.is_empty());
            let [name, text] = [&name, &text].map(|text| text.as_deref().map_or(ptr::null(), CStr::as_ptr));
            let datum = PeltonDatum { size: size_of::<PeltonDatum>(), kind, integer, real: 0.0, text };
            // SAFETY: the host copies the name and the datum before it returns.
            unsafe { (call.give)(call.host, name, &datum) };
        }
        Ok(())
    })
}
