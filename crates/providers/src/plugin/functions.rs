//! The named functions that a plugin adds.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use pelton_abi::*;
use pelton_ir::{Result, error};

use super::Instance;
use super::arena::Arena;
use super::library::Call;
use super::status::{checked, rust_text};

pub enum Datum {
    None,
    Integer(i64),
    Real(f64),
    Text(String),
}

/// What a function has given: a value without a name, or the items of a dict.
pub type Answer = Vec<(Option<String>, Datum)>;

type Function = unsafe extern "C" fn(*mut PeltonInstance, *const PeltonCall, *mut c_char) -> PeltonStatus;

impl Instance {
    pub fn function_names(&self) -> Result<Vec<String>> {
        Ok(functions(&self.owned.library.enter()?).into_iter().map(|(name, _)| name).collect())
    }

    pub fn call(&self, name: &str, arguments: &[Datum]) -> Result<Answer> {
        let call = self.owned.library.enter()?;
        let found = functions(&call).into_iter().find(|(known, _)| known == name);
        let (_, function) = found.ok_or_else(|| error!(Value, "the plugin has no function {name:?}"))?;
        let (mut arena, mut answer) = (Arena::default(), Answer::new());
        let data = arguments.iter().map(|datum| lower(datum, &mut arena)).collect::<Result<_>>()?;
        let request = PeltonCall {
            size: size_of::<PeltonCall>(),
            argument_count: arguments.len(),
            arguments: arena.list(data),
            host: (&raw mut answer).cast(),
            give,
        };
        // SAFETY: all that the request points to outlives the call.
        checked(|why| unsafe { function(self.owned.raw(&call), &request, why) }).map_err(|error| error.within(name))?;
        Ok(answer)
    }
}

fn functions(call: &Call<'_>) -> Vec<(String, Function)> {
    let table = call.table();
    // SAFETY: the table lists so many functions, which last while it is loaded.
    let read = |at| unsafe {
        let function = (*table.functions.add(at)).as_ref()?;
        rust_text(function.name).zip(function.call)
    };
    (0..if table.functions.is_null() { 0 } else { table.function_count }).filter_map(read).collect()
}

fn lower(datum: &Datum, arena: &mut Arena) -> Result<PeltonDatum> {
    let none = PeltonDatum { size: size_of::<PeltonDatum>(), kind: PELTON_NONE, integer: 0, real: 0.0, text: null() };
    Ok(match *datum {
        Datum::None => none,
        Datum::Integer(integer) => PeltonDatum { kind: PELTON_INTEGER, integer, ..none },
        Datum::Real(real) => PeltonDatum { kind: PELTON_REAL, real, ..none },
        Datum::Text(ref text) => PeltonDatum { kind: PELTON_TEXT, text: arena.text(text)?, ..none },
    })
}

unsafe extern "C" fn give(host: *mut c_void, name: *const c_char, datum: *const PeltonDatum) {
    // SAFETY: `host` is the answer of the running call, and the rest is null or valid.
    unsafe {
        let datum = match datum.as_ref() {
            Some(&PeltonDatum { kind: PELTON_INTEGER, integer, .. }) => Datum::Integer(integer),
            Some(&PeltonDatum { kind: PELTON_REAL, real, .. }) => Datum::Real(real),
            Some(&PeltonDatum { kind: PELTON_TEXT, text, .. }) => rust_text(text).map_or(Datum::None, Datum::Text),
            _ => Datum::None,
        };
        (*host.cast::<Answer>()).push((rust_text(name), datum));
    }
}
