//! The file of an executable: magic bytes, a version, a safetensors file without checksums, and a SHA-256 of all that.
//!
//! The safetensors file holds the program's bytes, the values of its state, and how calls relate to them.

use std::path::Path;

use pelton_ir::{Result, ensure};
use pelton_runtime::sync;
use sha2::{Digest, Sha256};

use crate::safetensors::{Contents, Reader};
use crate::source::{Sink, Sources};

const MAGIC: &[u8] = b"\x89Pelton exe\n";
const VERSION: u32 = 1;
const OPENING_BYTES: usize = MAGIC.len() + size_of::<u32>();
const HASH_BYTES: usize = 32;

pub fn write(contents: &Contents<'_>, sink: Sink<'_>) -> Result<()> {
    let mut hash = Sha256::new();
    let mut hashing = |piece: &[u8]| sink(piece).map(|()| hash.update(piece));
    hashing(&[MAGIC, &VERSION.to_le_bytes()].concat())?;
    contents.write_unchecked(&mut hashing)?;
    sink(&hash.finalize())
}

/// Verifies the whole file, and gives the safetensors file that is inside it.
pub fn open(path: &Path) -> Result<Reader> {
    let (mut sources, mut hash) = (Sources::default(), Sha256::new());
    let mut file = sources.read(path, check_opening)?;
    let stored = file.split_off(file.len().saturating_sub(HASH_BYTES));
    sources.read_in_pieces(&file, &mut |piece| Ok(sync::poll().map(|()| hash.update(piece))?))?;
    let is_whole = file.len() >= OPENING_BYTES && hash.finalize()[..] == stored[..];
    ensure!(is_whole, Value, "its checksum does not match, so it is cut short or corrupt; copy it again");
    Reader::new(sources, file.slice(OPENING_BYTES..))
}

fn check_opening(opening: &[u8], _len: u64) -> Result<()> {
    ensure!(!opening.is_empty(), Value, "it is empty");
    ensure!(opening.iter().zip(MAGIC).all(|(a, b)| a == b), Value, "it was not written by Executable.save");
    ensure!(opening.len() >= OPENING_BYTES + HASH_BYTES, Value, "it is cut short; copy it again");
    let version = u32::from_le_bytes(std::array::from_fn(|at| opening[MAGIC.len() + at]));
    ensure!(
        version == VERSION,
        Value,
        "it has format version {version}, and this Pelton reads {VERSION}; upgrade Pelton"
    );
    Ok(())
}
