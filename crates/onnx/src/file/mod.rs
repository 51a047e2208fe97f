//! A model as it is stored: reading it, checking its tensors, and writing it back.

mod external;
mod order;
pub(crate) mod proto;
mod replacement;
mod save;
mod screen;
mod sites;
mod statistics;
pub(crate) mod tensor;

use std::collections::HashMap;
use std::path::Path;

use bytes::Bytes;
use pelton_formats::source::Sources;
use pelton_ir::{Result, bail, error};
use pelton_tensor::Tensor;
use prost::Message;

use self::external::ExternalData;
use self::proto::{GraphProto, ModelProto, SparseTensorProto, TensorProto, lossy};
pub(crate) use self::replacement::Replacement;
pub use self::save::Saved;
use self::sites::{Site, for_each_site};
use crate::value::Value;

/// Its nodes are in order, its external data has been found, and each of its tensors has been read.
pub struct File {
    /// Boxed, so that the addresses of its tensors stay.
    pub(crate) proto: Box<ModelProto>,
    /// By site. One of a type that Pelton lacks is an error only if a node uses it.
    pub(crate) stored: Vec<Result<Value>>,
    sites: HashMap<usize, usize>,
    /// By site, the tensors that the caller has supplied. Their messages have no data.
    supplied: HashMap<usize, Tensor>,
    sources: Sources,
}

/// What the caller gives in place of parts of a model.
#[derive(Default)]
pub struct Supplied {
    /// By name. A tensor of plain numbers is used where it lies.
    pub initializers: HashMap<String, Value>,
    /// Files of external data, each as its location and its contents.
    pub files: Vec<(String, Vec<u8>)>,
}

/// What a file says of itself.
pub struct Metadata {
    pub ir_version: i64,
    pub opsets: Vec<(String, i64)>,
    pub producer_name: String,
    pub producer_version: String,
    pub domain: String,
    pub version: i64,
    pub description: String,
    pub graph_name: String,
    pub graph_description: String,
    pub custom: Vec<(String, String)>,
}

impl File {
    pub fn open(path: &Path, supplied: Supplied) -> Result<Self> {
        let mut sources = Sources::default();
        Self::decode(sources.read(path, screen::screen_opening)?, sources, ExternalData::beside(path), supplied)
    }

    /// External data is looked for in `folder`.
    pub fn from_bytes(bytes: &[u8], folder: Option<&Path>, supplied: Supplied) -> Result<Self> {
        let external = folder.map(ExternalData::in_folder).unwrap_or_default();
        let mut sources = Sources::default();
        Self::decode(sources.copy(bytes)?, sources, external, supplied)
    }

    fn decode(bytes: Bytes, mut sources: Sources, external: ExternalData, supplied: Supplied) -> Result<Self> {
        let (initializers, mut external) = (supplied.initializers, external.with_files(supplied.files));
        screen::screen(&bytes)?;
        let mut proto = Box::new(
            ModelProto::decode(bytes).map_err(|cause| error!(Value, "it is corrupt, or not an ONNX model: {cause}"))?,
        );
        let Some(graph) = &mut proto.graph else {
            bail!(Value, "it has no graph, so it is cut short or not an ONNX model")
        };
        order::sort_graph(graph)?;
        // The main graph's initializers are the first sites.
        let mut supplied = HashMap::new();
        for (site, stored) in graph.initializer.iter_mut().enumerate() {
            if let Some(value) = initializers.get(stored.name()) {
                supplied.extend(tensor::replace(value, stored)?.map(|tensor| (site, tensor)));
            }
        }
        for (origin, copy) in statistics::unshare(graph) {
            supplied.extend(supplied.get(&origin).map(|tensor| (copy, tensor.clone())));
        }
        proto.functions.iter_mut().try_for_each(|function| order::sort_nodes(&mut function.node).map(drop))?;

        let (mut stored, mut sites, mut budget) = (Vec::new(), HashMap::new(), tensor::MOST_SPARSE_BYTES);
        for_each_site(&mut proto, &mut |site| {
            let (address, name, value) = match site {
                Site::Dense(dense) => {
                    let value = match supplied.get(&stored.len()) {
                        Some(tensor) => Ok(tensor.clone().into()),
                        None => external.attach(dense, &mut sources).and_then(|()| {
                            let value = tensor::decode(dense, &sources)?;
                            tensor::compact(dense).map(|()| value)
                        }),
                    };
                    (std::ptr::from_ref(dense).addr(), dense.name(), value)
                }
                Site::Sparse(sparse) => {
                    let mut parts = sparse.values.iter_mut().chain(&mut sparse.indices);
                    let attached = parts.try_for_each(|part| external.attach(part, &mut sources));
                    let value = attached.and_then(|()| tensor::decode_sparse(sparse, &sources, &mut budget));
                    (std::ptr::from_ref(sparse).addr(), sparse.values.as_ref().map_or("", TensorProto::name), value)
                }
            };
            sites.insert(address, stored.len());
            match value.map_err(|error| error.within(&format!("the tensor {name:?}"))) {
                Err(error) if error.kind() != pelton_ir::ErrorKind::Unsupported => return Err(error),
                value => stored.push(value),
            }
            Ok(())
        })?;
        sources.release();
        Ok(Self { proto, stored, sites, supplied, sources })
    }

    pub(crate) fn graph(&self) -> &GraphProto {
        self.proto.graph.as_ref().expect("decoding has checked it")
    }

    /// Of one of this file's own tensors.
    pub(crate) fn site(&self, tensor: &TensorProto) -> usize {
        self.sites[&std::ptr::from_ref(tensor).addr()]
    }

    pub(crate) fn sparse_site(&self, tensor: &SparseTensorProto) -> usize {
        self.sites[&std::ptr::from_ref(tensor).addr()]
    }

    pub fn initializer_names(&self) -> impl Iterator<Item = &str> {
        self.graph().initializer.iter().map(TensorProto::name)
    }

    pub fn metadata(&self) -> Metadata {
        let (model, graph) = (&self.proto, self.graph());
        Metadata {
            ir_version: model.ir_version(),
            opsets: model.opset_import.iter().map(|opset| (opset.domain().into(), opset.version())).collect(),
            producer_name: model.producer_name().into(),
            producer_version: model.producer_version().into(),
            domain: model.domain().into(),
            version: model.model_version(),
            description: lossy(model.doc_string()),
            graph_name: graph.name().into(),
            graph_description: lossy(graph.doc_string()),
            custom: model.metadata_props.iter().map(|entry| (lossy(entry.key()), lossy(entry.value()))).collect(),
        }
    }
}
