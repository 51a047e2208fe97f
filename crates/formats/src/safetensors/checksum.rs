//! The checksums that Pelton adds to a file: one for each tensor, and one for the structure.
//!
//! A tensor's checksum covers its name, dtype, shape and bytes. It is stored in the tensor's header entry, where other
//! readers ignore it, and where a tool that rewrites the tensors leaves no stale checksum behind. The version and the CRC
//! are two fields, so damage to the key of either cannot make a file look as if it had no checksum.

use crc32fast::Hasher;
use pelton_ir::{Result, ensure, error};
use serde_json::{Value, json};

use super::json::brief;

/// Version 1 of the format is the same as this one, but has no checksums.
const VERSION: u32 = 2;
/// The keys of the two fields: the version and the CRC.
pub const KEYS: [&str; 2] = ["pelton.version", "pelton.crc32"];

/// The values of the two fields. A field that is absent, as in the files of other libraries, is null.
pub type Fields = [Value; 2];

/// Begins a CRC-32 with a description of what follows, written as compact JSON in ASCII.
pub fn begin(description: &Value) -> Hasher {
    let mut crc = Hasher::new();
    description.to_string().encode_utf16().for_each(|unit| match u8::try_from(unit) {
        Ok(byte @ ..=b'~') => crc.update(&[byte]),
        _ => crc.update(format!("\\u{unit:04x}").as_bytes()),
    });
    crc
}

pub fn fields(crc: Hasher) -> Fields {
    [json!(VERSION.to_string()), json!(format!("{:08x}", crc.finalize()))]
}

pub fn verify(crc: Hasher, stored: &Fields, subject: &str) -> Result<()> {
    let version = stored[0].as_str().and_then(|text| text.parse::<u32>().ok()).filter(|&version| version > 0);
    let version =
        version.ok_or_else(|| error!(Value, "the header is corrupt: {} is {}", KEYS[0], brief(&stored[0])))?;
    ensure!(
        version <= VERSION,
        Value,
        "it has format version {version}, and this Pelton reads {VERSION}; upgrade Pelton"
    );
    ensure!(*stored == fields(crc), Value, "it is corrupt: the checksum of {subject} does not match; use another copy");
    Ok(())
}
