//! Tensor data that lies in other files, which must be beside the model.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use pelton_formats::source::Sources;
use pelton_ir::{Result, ensure, error};

use super::proto::{EXTERNAL, TensorProto, lossy};

#[derive(Default)]
pub struct ExternalData {
    /// Where locations count from.
    folder: Option<PathBuf>,
    /// That folder, and the one that the model really is in, since a hub's cache links both to a folder of blobs.
    allowed: Vec<PathBuf>,
    /// By their real paths.
    files: HashMap<PathBuf, Bytes>,
    /// By their locations, the contents of the files that the caller has in memory.
    given: HashMap<PathBuf, Bytes>,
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

    /// These contents take the place of the files at their locations.
    pub fn with_files(self, files: Vec<(String, Vec<u8>)>) -> Self {
        let given = files.into_iter().filter_map(|(location, bytes)| Some((plain_path(&location)?, bytes.into())));
        Self { given: given.collect(), ..self }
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
        let outside = || error!(Value, "its external data {location:?} lies outside the model's folder");
        let relative = plain_path(location).ok_or_else(outside)?;
        if let Some(bytes) = self.given.get(&relative) {
            return Ok(bytes.clone());
        }
        let path = self.folder.as_ref().map(|folder| folder.join(&relative)).ok_or_else(|| {
            error!(Value, "its external data is in {location:?}; load the model by its path, not as bytes")
        })?;
        let beside_target =
            |missing| self.allowed.iter().find_map(|real| real.join(&relative).canonicalize().ok()).ok_or(missing);
        let real = path.canonicalize().or_else(beside_target).map_err(|cause| {
            error!(Value, "its external data file {path:?} is missing ({cause}); it must be beside the model")
        })?;
        ensure!(self.allowed.iter().any(|folder| real.starts_with(folder)), Value, "{}", outside());
        if !self.files.contains_key(&real) {
            let bytes = sources
                .read(&real, |_, _| Ok(()))
                .map_err(|error| error.within(&format!("its external data {location:?}")))?;
            self.files.insert(real.clone(), bytes);
        }
        Ok(self.files[&real].clone())
    }
}

/// The location without its `.` and `..`, unless it is absolute or leaves the folder that it counts from.
fn plain_path(location: &str) -> Option<PathBuf> {
    let mut path = PathBuf::new();
    for part in Path::new(location).components() {
        match part {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            Component::ParentDir if path.pop() => {}
            _ => return None,
        }
    }
    Some(path)
}
