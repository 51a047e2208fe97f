//! Writing a model, with its large tensors in a second file where one would be too long.

use std::collections::HashMap;

use bytes::Bytes;
use pelton_ir::{Result, ensure};
use pelton_tensor::Tensor;
use prost::Message;

use super::proto::{EXTERNAL, Entry, ModelProto, TensorProto};
use super::screen::MOST_BYTES;
use super::sites::{Site, for_each_site};
use super::{File, tensor};

/// Smaller tensors stay in the model, where shape inference can read them.
const LEAST_EXTERNAL_BYTES: usize = 1024;
/// So that a reader can map each tensor and use it where it lies.
const ALIGNMENT: usize = 4096;

/// The bytes to be written.
pub struct Saved {
    pub model: Vec<u8>,
    /// The name of the file beside the model, and its contents in pieces.
    pub data: Option<(String, Vec<Bytes>)>,
}

impl File {
    /// The same model, with other values at some sites. See [`Saved::of`] for the rest.
    pub fn saved(&self, changed: &HashMap<usize, Tensor>, name: &str, external: Option<bool>) -> Result<Saved> {
        let (mut model, mut sites) = ((*self.proto).clone(), 0..);
        for_each_site(&mut model, &mut |site| match (sites.next().and_then(|site| changed.get(&site)), site) {
            (Some(value), Site::Dense(dense)) => tensor::encode(value, dense),
            (Some(value), Site::Sparse(sparse)) => tensor::encode_sparse(value, sparse),
            (None, _) => Ok(()),
        })?;
        Saved::of(model, name, external)
    }
}

impl Saved {
    /// `name` is that of the model's file. The data's file is named by its contents too, so that it never takes the
    /// place of what an older model needs. Unless `external` says otherwise, there is one only where it is needed.
    pub(crate) fn of(mut model: ModelProto, name: &str, external: Option<bool>) -> Result<Self> {
        let mut data = None;
        if external.unwrap_or_else(|| model.encoded_len() > MOST_BYTES) {
            let mut hasher = blake3::Hasher::new();
            for_each_large(&mut model, &mut |tensor| _ = hasher.update(tensor.raw_data()))?;
            let location = format!("{name}.{}.data", &hasher.finalize().to_hex()[..16]);
            let (mut pieces, mut end) = (Vec::new(), 0usize);
            for_each_large(&mut model, &mut |tensor| {
                let (bytes, offset) = (tensor.raw_data.take().unwrap_or_default(), end.next_multiple_of(ALIGNMENT));
                let entries = [
                    ("location", location.clone()),
                    ("offset", offset.to_string()),
                    ("length", bytes.len().to_string()),
                ];
                tensor.external_data =
                    entries.map(|(key, value)| Entry { key: Some(key.into()), value: Some(value.into()) }).into();
                tensor.data_location = Some(EXTERNAL);
                let padding = vec![0; offset - end].into();
                end = offset + bytes.len();
                pieces.extend([padding, bytes]);
            })?;
            data = (!pieces.is_empty()).then_some((location, pieces));
        }
        ensure!(
            model.encoded_len() <= MOST_BYTES,
            Value,
            "the model is over protobuf's limit of 2 GiB without external data"
        );
        Ok(Self { model: model.encode_to_vec(), data })
    }
}

fn for_each_large(model: &mut ModelProto, visit: &mut dyn FnMut(&mut TensorProto)) -> Result<()> {
    for_each_site(model, &mut |site| {
        if let Site::Dense(tensor) = site
            && tensor.raw_data().len() >= LEAST_EXTERNAL_BYTES
        {
            visit(tensor);
        }
        Ok(())
    })
}
