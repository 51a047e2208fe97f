//! Tensor data that lies in other files, which must be beside the model.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use pelton_ir::{Result, ensure, error};

use super::proto::{EXTERNAL, TensorProto, lossy};
use super::source::Sources;

#[derive(Default)]
pub struct ExternalData {
    /// Where locations count from.
    folder: Option<PathBuf>,
    /// That folder, and the one that the model really is in, since a hub's cache links both to a folder of blobs.
    allowed: Vec<PathBuf>,
    files: HashMap<PathBuf, Bytes>,
}

impl ExternalData {
    pub fn in_folder(folder: &Path) -> Self {
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        Self { folder: Some(folder.into()), allowed: folder.canonicalize().into_iter().collect(), ..Self::default() }
    }

    pub fn beside(model: &Path) -> Self {
        let mut data = Self::in_folder(model.parent().unwrap_or(model));
        data.allowed.extend(model.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned())));
        data
    }

    /// Gives the tensor its data as if that were stored in it.
    pub fn attach(&mut self, tensor: &mut TensorProto, sources: &mut Sources) -> Result<()> {
        if tensor.data_location() != EXTERNAL {
            return Ok(());
        }
        let entry = |key: &str| {
            tensor.external_data.iter().rfind(|entry| entry.key() == key.as_bytes()).map(|entry| lossy(entry.value()))
        };
        let number = |key: &str| {
            let invalid = |text| error!(Value, "the {key} of its external data is {text:?}, not a count of bytes");
            entry(key).map(|text| text.trim().parse::<usize>().map_err(|_| invalid(text))).transpose()
        };
        let location = entry("location").ok_or_else(|| error!(Value, "its external data has no location"))?;
        let (file, offset) = (self.file(&location, sources)?, number("offset")?.unwrap_or(0));
        let len = number("length")?.map_or_else(|| super::tensor::byte_count(tensor), Ok)?;
        let end = offset.checked_add(len).filter(|&end| end <= file.len()).ok_or_else(|| {
            let has = file.len();
            error!(
                Value,
                "it needs {len} bytes from byte {offset} of {location:?}, which has {has} and is perhaps cut short"
            )
        })?;
        (tensor.raw_data, tensor.data_location) = (Some(file.slice(offset..end)), None);
        tensor.external_data.clear();
        Ok(())
    }

    fn file(&mut self, location: &str, sources: &mut Sources) -> Result<Bytes> {
        let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let outside = || error!(Value, "its external data {location:?} lies outside the model's folder");
        Path::new(location).components().all(is_inside).then_some(()).ok_or_else(outside)?;
        let path = self.folder.as_ref().map(|folder| folder.join(location)).ok_or_else(|| {
            error!(Value, "its external data is in {location:?}; load the model by its path, not as bytes")
        })?;
        let beside_target =
            |missing| self.allowed.iter().find_map(|real| real.join(location).canonicalize().ok()).ok_or(missing);
        let real = path.canonicalize().or_else(beside_target).map_err(|cause| {
            error!(Value, "its external data file {path:?} is missing ({cause}); it must be beside the model")
        })?;
        ensure!(self.allowed.iter().any(|folder| real.starts_with(folder)), Value, "{}", outside());
        if !self.files.contains_key(&real) {
            let bytes =
                sources.read(&real).map_err(|error| error.within(&format!("its external data {location:?}")))?;
            self.files.insert(real.clone(), bytes);
        }
        Ok(self.files[&real].clone())
    }
}
