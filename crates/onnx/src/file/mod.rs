//! A model as it is stored: reading it, checking its tensors, editing it, and writing it back.
//!
//! A site is a place where the file stores a tensor. Sites are numbered in the order in which `sites` lists them.

mod dialect;
mod edit;
mod external;
pub(crate) mod order;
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

pub use self::dialect::Dialect;
use self::external::ExternalData;
use self::proto::{GraphProto, ModelProto, TensorProto, lossy};
pub(crate) use self::replacement::Replacement;
pub use self::save::Saved;
use self::sites::Site;
use crate::value::Value;

/// An imported file. Its nodes are in order, its external data has been found, and each of its tensors has been read.
pub struct File {
    /// The message is boxed so that its tensors keep their addresses, which are the keys of `sites`.
    pub(crate) proto: Box<ModelProto>,
    /// Each site has its value here. A type that Pelton lacks is an error only if a node uses the value.
    pub(crate) stored: Vec<Result<Value>>,
    sites: HashMap<usize, usize>,
    /// These are the tensors that the caller has supplied, by site. Their messages have no data.
    supplied: HashMap<usize, Tensor>,
    sources: Sources,
    unshared: statistics::Changes,
}

/// What the caller gives the importer beside the file.
#[derive(Default)]
pub struct Supplied {
    /// These values replace the initializers of the same names. A tensor of plain numbers is not copied.
    pub initializers: HashMap<String, Value>,
    /// These replace files of external data. Each has its location and its contents.
    pub files: Vec<(String, Vec<u8>)>,
    pub dialect: Dialect,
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

    /// Imports the same model again, with other initializers or in another dialect.
    pub fn reimported(&self, supplied: Supplied) -> Result<Self> {
        self.edited(supplied.dialect, |_, initializers| {
            initializers.extend(supplied.initializers);
            Ok(())
        })
    }

    /// Imports a changed copy of the model, which shares this one's memory and so reads no file again. `edit` gets the
    /// graph as its author wrote it, and the values of [`Supplied::initializers`].
    pub(crate) fn edited(
        &self,
        dialect: Dialect,
        edit: impl FnOnce(&mut GraphProto, &mut HashMap<String, Value>) -> Result<()>,
    ) -> Result<Self> {
        let named = |(&site, x): (&usize, &Tensor)| (self.graph().initializer[site].name().into(), x.clone().into());
        let (mut proto, mut initializers) = (self.proto.clone(), self.supplied.iter().map(named).collect());
        // Before IR version 4, every initializer had to be an input too.
        proto.ir_version = Some(proto.ir_version().max(4));
        let graph = proto.graph.get_or_insert_default();
        self.unshared.undo(graph);
        edit(graph, &mut initializers)?;
        proto.import_extensions();
        let supplied = Supplied { initializers, files: Vec::new(), dialect };
        Self::import(proto, self.sources.clone(), ExternalData::default(), supplied)
    }

    fn decode(bytes: Bytes, sources: Sources, external: ExternalData, supplied: Supplied) -> Result<Self> {
        screen::screen(&bytes)?;
        let proto =
            ModelProto::decode(bytes).map_err(|cause| error!(Value, "it is corrupt, or not an ONNX model: {cause}"))?;
        Self::import(proto.into(), sources, external, supplied)
    }

    fn import(
        mut proto: Box<ModelProto>,
        mut sources: Sources,
        external: ExternalData,
        supplied: Supplied,
    ) -> Result<Self> {
        let (initializers, mut external) = (supplied.initializers, external.with_files(supplied.files));
        supplied.dialect.restate(&mut proto);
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
        let unshared = statistics::unshare(graph);
        for &(origin, copy) in &unshared.copies {
            supplied.extend(supplied.get(&origin).map(|tensor| (copy, tensor.clone())));
        }
        proto.functions.iter_mut().try_for_each(|function| order::sort_nodes(&mut function.node).map(drop))?;

        let (mut stored, mut sites, mut budget) = (Vec::new(), HashMap::new(), tensor::MOST_SPARSE_BYTES);
        for site in sites::sites(&mut proto) {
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
                    (std::ptr::from_ref(sparse).addr(), sparse.name(), value)
                }
            };
            sites.insert(address, stored.len());
            match value.map_err(|error| error.within(&format!("the tensor {name:?}"))) {
                Err(error) if error.kind() != pelton_ir::ErrorKind::Unsupported => return Err(error),
                value => stored.push(value),
            }
        }
        sources.release();
        Ok(Self { proto, stored, sites, supplied, sources, unshared })
    }

    pub(crate) fn graph(&self) -> &GraphProto {
        self.proto.graph.as_ref().expect("decoding has checked it")
    }

    /// The tensor, which is dense or sparse, must be one of this file's own messages, and not a copy.
    pub(crate) fn site<T>(&self, tensor: &T) -> usize {
        self.sites[&std::ptr::from_ref(tensor).addr()]
    }

    pub fn initializer_names(&self) -> impl Iterator<Item = &str> {
        self.graph().initializer.iter().map(TensorProto::name)
    }

    /// Gives the main graph's dense initializers with their values, without the copies that importing has added.
    pub fn stored_initializers(&self) -> impl Iterator<Item = (&str, &Result<Value>)> {
        self.initializer_names().zip(&self.stored).take(self.graph().initializer.len() - self.unshared.copies.len())
    }

    /// Gives each node of the main graph as its operator and its attributes. One that is no number reads as 0.
    pub fn node_settings(&self) -> impl Iterator<Item = (&str, HashMap<&str, f64>)> {
        self.graph().node.iter().map(|node| {
            let numbers = node.attribute.iter().map(|a| (a.name(), a.f.map_or(a.i() as f64, f64::from)));
            (node.op_type(), numbers.collect())
        })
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
