//! Loads an executable's program, prints it and saves it. If its inputs are small, binds it and runs it.

#![no_main]

use std::sync::Arc;
use std::time::Instant;

use pelton_device::{Host, Value};
use pelton_fuzz::{OPEN_SIZE, PATIENCE, confine, mutate_with, program, read, small_input};
use pelton_ir::{Bindings, Result, TensorType, ensure};
use pelton_jit::{Call, Executable, Port};
use pelton_tensor::Handle;

libfuzzer_sys::fuzz_target!(init: confine(), |bytes: &[u8]| {
    _ = exercise(bytes);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate_with(data, [size, most], |bytes| seed.is_multiple_of(2).then(|| program::mutate(bytes, seed))?)
});

fn exercise(bytes: &[u8]) -> Result<()> {
    let executable = Executable::from_bytes(bytes)?;
    executable.text(false)?;
    executable.text(true)?;
    Executable::from_bytes(&executable.to_bytes()?).expect("what was saved loads again");
    // The second run follows the memory plan that the first recorded.
    [OPEN_SIZE, OPEN_SIZE, 1, 0].into_iter().for_each(|size| _ = run(&executable, size));
    Ok(())
}

fn run(executable: &Executable, size: i64) -> Option<()> {
    let integers: Bindings = executable.graph().free_symbols().into_iter().map(|symbol| (symbol, size)).collect();
    let handles: Vec<_> =
        executable.interface().ports.iter().map(|port| handle(port, &integers)).collect::<Option<_>>()?;
    let host = Arc::new(Deadline(Instant::now() + PATIENCE));
    let (results, token) = executable.call(Call { integers, host, ..Call::new(&handles) }).ok()?.ok()?;
    _ = token.wait();
    results.into_iter().chain(handles.iter().map(Handle::get)).for_each(|result| read(&result));
    Some(())
}

fn handle(port: &Port, bindings: &Bindings) -> Option<Handle> {
    let input = || small_input(&port.ty.bind(bindings));
    let handle = Handle::new(input()?);
    if port.has_grad == Some(true) {
        handle.set_grad(input()).ok()?;
    }
    Some(handle)
}

struct Deadline(Instant);

impl Host for Deadline {
    fn call(&self, _: usize, _: Vec<Value>, _: &[TensorType]) -> Result<Vec<Value>> {
        panic!("a loaded program called back into its host")
    }

    fn may_go_on(&self) -> Result<()> {
        ensure!(Instant::now() < self.0, Runtime, "the run took too long");
        Ok(())
    }
}
