//! Reading a user's file so that its tensors can be used where they lie.
//!
//! A large file is copied to a private one, which is mapped. So writing over the user's file later can neither crash
//! the process nor change a tensor, and a tensor costs memory only while it is in use.

use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use pelton_ir::{Error, Result, TensorType, ensure, error};
use pelton_runtime::file::ReadError;
use pelton_tensor::{MappedFile, Tensor};

/// A function that is given the bytes of a file or a tensor, one piece after another.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// A smaller file is not worth a mapping, and is read into memory.
const LEAST_MAPPED_BYTES: u64 = 1 << 20;
/// So many of a file's first bytes tell what kind of file it is.
const OPENING_BYTES: u64 = 256;
const PIECE_BYTES: usize = 1 << 20;

/// The mapped files that a model's bytes lie in.
#[derive(Default, Clone)]
pub struct Sources {
    files: Vec<Arc<MappedFile>>,
    /// Whether the tensors are saved state, which training may replace after one use. Packing those at their first
    /// use, as a model's constants are packed, would hold each twice: once for each direction of the first step.
    pub(crate) holds_state: bool,
}

struct Owner(Arc<MappedFile>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn failed(cause: io::Error) -> Error {
    error!(Value, "{cause}")
}

impl Sources {
    /// Gives a file's contents. `check` sees the first bytes and the length, and can refuse the file before it is copied.
    pub fn read(&mut self, path: &Path, check: fn(&[u8], u64) -> Result<()>) -> Result<Bytes> {
        ensure!(path.metadata().map_err(failed)?.is_file(), Value, "it is a folder, a pipe or a device, not a file");
        let mut file = &std::fs::File::open(path).map_err(failed)?;
        let stamp = move || file.metadata().map(|about| (about.len(), about.modified().ok())).map_err(failed);
        let (before @ (len, _), mut bytes) = (stamp()?, Vec::new());
        file.take(OPENING_BYTES).read_to_end(&mut bytes).map_err(failed)?;
        check(&bytes, len)?;
        let bytes = match len {
            ..LEAST_MAPPED_BYTES => file.read_to_end(&mut bytes).map(|_| bytes.into()).map_err(failed),
            _ => self.map(file),
        };
        ensure!(stamp()? == before, Value, "it was written to while it was being read; load it when it is complete");
        bytes
    }

    /// Treats bytes in memory as if they were read from a file, so that they too leave memory once they are packed.
    pub fn copy(&mut self, contents: &[u8]) -> Result<Bytes> {
        match contents.len() as u64 {
            ..LEAST_MAPPED_BYTES => Ok(Bytes::copy_from_slice(contents)),
            _ => self.map(io::Cursor::new(contents)),
        }
    }

    fn map(&mut self, file: impl Read + Seek) -> Result<Bytes> {
        let mapped = MappedFile::new(file).map_err(|error| match error {
            ReadError::Io(cause) => failed(cause),
            ReadError::Memory(cause) => error!(Memory, "no temporary folder has room for a copy of it, and {cause}"),
            ReadError::Interrupted(cause) => cause.into(),
        })?;
        self.files.push(mapped.clone());
        Ok(Bytes::from_owner(Owner(mapped)))
    }

    /// Finds the mapped file that these bytes lie in, and their offset there.
    fn locate(&self, bytes: &[u8]) -> Option<(&Arc<MappedFile>, usize)> {
        let file = self.files.iter().find(|file| file.as_ptr_range().contains(&bytes.as_ptr()))?;
        Some((file, bytes.as_ptr().addr() - file.as_ptr().addr()))
    }

    /// Makes a tensor of these bytes. They are copied unless they lie in a mapped file.
    pub fn tensor(&self, ty: TensorType, bytes: &[u8]) -> Result<Tensor> {
        match self.locate(bytes) {
            Some((file, offset)) => Tensor::from_mapped(ty, file, offset, !self.holds_state),
            None => Tensor::from_bytes(ty, bytes),
        }
    }

    /// Gives `sink` the bytes in pieces, and leaves no more of a mapped file in memory than there was.
    pub fn read_in_pieces(&self, bytes: &[u8], sink: Sink<'_>) -> Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            sink(piece)?;
            if let Some((file, offset)) = self.locate(piece) {
                file.release(offset..offset + piece.len());
            }
        }
        Ok(())
    }

    /// Gives back the pages that loading has touched.
    pub fn release(&self) {
        self.files.iter().for_each(|file| file.release(0..file.len()));
    }
}
