//! The memory that a model's bytes are in. Tensors in a mapped file are used where they lie.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use pelton_ir::{Result, TensorType, ensure, error};
use pelton_tensor::{MappedFile, Tensor};

/// A smaller file is read, so that its owner is free to write over it.
const LEAST_MAPPED_BYTES: u64 = 8 << 20;

#[derive(Default)]
pub struct Sources(Vec<Arc<MappedFile>>);

struct Owner(Arc<MappedFile>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Sources {
    pub fn read(&mut self, path: &Path) -> Result<Bytes> {
        let failed = |cause: std::io::Error| error!(Value, "{cause}");
        let about = path.metadata().map_err(failed)?;
        ensure!(about.is_file(), Value, "it is a folder, a pipe or a device, not a file");
        let mut file = std::fs::File::open(path).map_err(failed)?;
        if about.len() < LEAST_MAPPED_BYTES {
            let mut bytes = Vec::new();
            return file.read_to_end(&mut bytes).map(|_| bytes.into()).map_err(failed);
        }
        let mapped = MappedFile::new(&file).map_err(failed)?;
        self.0.push(mapped.clone());
        Ok(Bytes::from_owner(Owner(mapped)))
    }

    pub fn tensor(&self, ty: TensorType, bytes: &[u8]) -> Result<Tensor> {
        match self.0.iter().find(|file| file.as_ptr_range().contains(&bytes.as_ptr())) {
            Some(file) => Tensor::from_mapped(ty, file, bytes.as_ptr().addr() - file.as_ptr().addr()),
            None => Tensor::from_bytes(ty, bytes),
        }
    }

    /// Gives back the pages that loading has touched.
    pub fn release(&self) {
        self.0.iter().for_each(|file| file.release(0..file.len()));
    }
}
