//! Reading the tensors of a file, which stay mapped and cost memory only while they are in use.

use std::path::Path;

use bytes::Bytes;
use indexmap::IndexMap;
use pelton_ir::{DType, Result, Shape, TensorType, ensure, error};
use pelton_runtime::sync;
use pelton_tensor::Tensor;
use serde_json::{Value, json};

use super::header::{self, Entry, Header};
use super::json::{quoted, screen};
use super::{Dtype, STRUCTURE_KEY, checksum};
use crate::source::Sources;

/// A file whose whole header has been checked. A tensor's own bytes are checked when it is asked for.
pub struct Reader {
    pub metadata: IndexMap<String, String>,
    pub entries: IndexMap<String, Entry>,
    sources: Sources,
    data: Bytes,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let mut sources = Sources::default();
        let file = sources.read(path, |opening, len| header::check_opening(opening, len).map(drop))?;
        Self::new(sources, file)
    }

    /// Reads a file's contents. Those that lie in one of `sources` are mapped, and any others are copied.
    pub fn new(mut sources: Sources, file: Bytes) -> Result<Self> {
        sources.holds_state = true;
        let Header { metadata, entries, end } = header::parse(&file)?;
        Ok(Self { metadata, entries, sources, data: file.slice(end..) })
    }

    /// Gives the verified text of the structure, or `None` if the file is a plain dict of tensors.
    pub fn structure(&self) -> Result<Option<&str>> {
        let stored = checksum::KEYS.map(|key| json!(self.metadata.get(key)));
        let text = match self.metadata.get(STRUCTURE_KEY) {
            None if stored[0].is_null() => return Ok(None),
            text => text.map_or("", String::as_str),
        };
        if stored != [json!("1"), Value::Null] {
            checksum::verify(checksum::begin(&json!([text])), &stored, STRUCTURE_KEY)?;
        }
        screen(text, STRUCTURE_KEY).map(|()| Some(text))
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| error!(Value, "it has no tensor {}", quoted(name)))
    }

    /// Verifies a tensor and gives it. If Pelton lacks its dtype, the result is a vector of its bytes, as uint8.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let Entry { dtype, dtype_name, shape, range, checksum: stored } = self.entry(name)?;
        let (bytes, has_checksum) = (&self.data[range.clone()], stored.iter().any(|field| !field.is_null()));
        let (mut crc, mut are_bools) = (checksum::begin(&json!([name, dtype, shape])), true);
        self.sources.read_in_pieces(bytes, &mut |piece| {
            if has_checksum {
                crc.update(piece);
            }
            are_bools &= *dtype != Dtype::BOOL || piece.iter().fold(0, |all, byte| all | byte) <= 1;
            Ok(sync::poll()?)
        })?;
        if has_checksum {
            checksum::verify(crc, stored, &format!("the tensor {}", quoted(name)))?;
        }
        ensure!(are_bools, Value, "the bool tensor {} is corrupt: it has bytes other than 0 and 1", quoted(name));
        let ty = match DType::ALL.into_iter().find(|dtype| dtype.name() == *dtype_name) {
            Some(dtype) => TensorType::new(dtype, shape.iter().copied().collect::<Shape>()),
            None => TensorType::new(DType::U8, [bytes.len()]),
        };
        self.sources.tensor(ty, bytes)
    }
}

/// Reading the header and the small tensors has brought pages of the file into memory, and no tensor needs those.
impl Drop for Reader {
    fn drop(&mut self) {
        self.sources.release();
    }
}
