//! Graphs and sizes as bytes that every later release reads.
//!
//! A document is its version and then one value. An integer is a zigzag LEB128 number, a float its little-endian bits,
//! a sequence its length and its items, a struct its fields, and a variant its name and its fields. No order of
//! declaration leaks into the bytes. A new variant needs only a new name; any other change needs a new [`VERSION`],
//! beside a reader for the old one.
//!
//! Reading trusts nothing: whatever has an invariant is rebuilt by the code that upholds it.

mod basic;
mod macros;

use crate::{Error, Result, ensure, error};

const VERSION: usize = 1;

/// Of regions and sizes together. It bounds the recursion of the reader, and of all that walks what it has read.
const DEEPEST: usize = 128;

pub trait Encode {
    fn write(&self, out: &mut Vec<u8>);
}

/// A value takes at least one byte.
pub trait Decode: Sized {
    fn read(reader: &mut Reader<'_>) -> Result<Self>;
}

pub fn to_bytes(value: &(impl Encode + ?Sized)) -> Vec<u8> {
    let mut out = Vec::new();
    VERSION.write(&mut out);
    value.write(&mut out);
    out
}

pub fn from_bytes<T: Decode>(bytes: &[u8], what: &str) -> Result<T> {
    let mut reader = Reader { rest: bytes, depth: 0 };
    let value = reader.document();
    value.map_err(|error| error.within(&format!("cannot read {what} at byte {}", bytes.len() - reader.rest.len())))
}

pub struct Reader<'a> {
    rest: &'a [u8],
    depth: usize,
}

impl<'a> Reader<'a> {
    pub fn read<T: Decode>(&mut self) -> Result<T> {
        T::read(self)
    }

    /// Reads a value of a type that can contain itself.
    pub fn nested<T>(&mut self, read: fn(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(self.depth < DEEPEST, Value, "regions and sizes are nested more than {DEEPEST} deep");
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value
    }

    /// The length of a sequence, which the remaining bytes can hold.
    pub fn length(&mut self) -> Result<usize> {
        let length = self.read()?;
        ensure!(length <= self.rest.len(), Value, "a length of {length} exceeds the {} bytes left", self.rest.len());
        Ok(length)
    }

    pub fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| error!(Value, "a text is not UTF-8"))
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.length()?;
        let (bytes, rest) = self.rest.split_at(length);
        self.rest = rest;
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(|| error!(Value, "the data ends early"))?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn document<T: Decode>(&mut self) -> Result<T> {
        let version: usize = self.read()?;
        ensure!(
            version == VERSION,
            Unsupported,
            "its format has version {version}, but this release reads {VERSION}; try a newer release of Pelton"
        );
        let value = self.read()?;
        ensure!(self.rest.is_empty(), Value, "{} bytes follow its end", self.rest.len());
        Ok(value)
    }
}

pub fn unknown(what: &str, name: &str) -> Error {
    error!(Unsupported, "this release has no {what} named \"{:.60}\"; try a newer one", name.escape_debug().to_string())
}
