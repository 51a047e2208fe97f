//! Reads a safetensors file with all its tensors, and checks that those can be written and read again.

#![no_main]

use std::io::Cursor;

use pelton_formats::safetensors::{Contents, Item, Reader};
use pelton_ir::Result;

/// An input may be a header, a zero and the data. It gets its size here, so that the header can change its length.
fn as_file(input: &[u8]) -> Vec<u8> {
    match input.iter().position(|&byte| byte == 0).filter(|_| input.starts_with(b"{")) {
        Some(end) => [&(end as u64).to_le_bytes(), &input[..end], &input[end + 1..]].concat(),
        None => input.to_vec(),
    }
}

fn read(file: Vec<u8>) -> Result<Contents<'static>> {
    let reader = Reader::new(Default::default(), file.into())?;
    reader.structure()?;
    let tensors = reader.entries.keys().map(|name| Ok((name.clone(), Item::of(reader.tensor(name)?)?)));
    Ok(Contents { tensors: tensors.collect::<Result<_>>()?, metadata: Default::default() })
}

libfuzzer_sys::fuzz_target!(init: pelton_fuzz::confine(), |input: &[u8]| {
    if let Ok(contents) = read(as_file(input)) {
        let mut file = Cursor::new(Vec::new());
        contents.write(&mut file).expect("what was read can be written");
        read(file.into_inner()).expect("what was written can be read");
    }
});
