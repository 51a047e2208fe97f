//! Writing a file in small pieces, so that no second copy of a tensor is made.

use std::cmp::Reverse;
use std::io::{self, Seek, SeekFrom, Write};
use std::sync::Arc;

use crc32fast::Hasher;
use indexmap::IndexMap;
use pelton_ir::{Error, Result, Size, ensure, error};
use pelton_tensor::Tensor;
use serde_json::{Map, Value, json};

use super::json::{commas, quoted};
use super::{DTYPES, Dtype, METADATA_KEY, MOST_AXES, MOST_HEADER_BYTES, STRUCTURE_KEY, checksum};
use crate::source::Sink;

/// What a file is to hold. Its header lists the tensors in this order.
pub struct Contents<'a> {
    pub tensors: IndexMap<String, Item<'a>>,
    pub metadata: IndexMap<String, String>,
}

/// One tensor of a file, whose elements may be in any library's memory.
pub struct Item<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    read: Box<dyn Fn(Sink<'_>) -> Result<()> + 'a>,
}

impl<'a> Item<'a> {
    /// `read` must give its sink the elements' bytes, little-endian and in row-major order. It may be called twice.
    pub fn new(dtype_name: &str, shape: Vec<usize>, read: impl Fn(Sink<'_>) -> Result<()> + 'a) -> Result<Self> {
        let row = DTYPES.iter().find(|row| row.1 == dtype_name);
        let dtype = row.ok_or_else(|| error!(DType, "a safetensors file cannot hold {dtype_name}"))?.0;
        Ok(Self { dtype, shape, read: Box::new(read) })
    }

    pub fn of(tensor: Tensor) -> Result<Self> {
        let shape = tensor.shape().iter().map(Size::known).collect::<Result<_>>()?;
        Self::new(tensor.dtype().name(), shape, move |sink| tensor.read_in_pieces(sink))
    }
}

/// An I/O error that only wraps the host's exception gives that exception back.
fn failed(cause: io::Error) -> Error {
    let kind = error!(Runtime, "{cause}");
    cause.into_inner().map_or(kind, |host| Arc::<dyn std::error::Error + Send + Sync>::from(host).into())
}

impl Contents<'_> {
    /// Writes the file with checksums.
    pub fn write(&self, file: &mut (impl Write + Seek)) -> Result<()> {
        let Ok(start) = file.stream_position() else {
            // The header of a pipe cannot be corrected afterwards, so a first pass only finds the checksums.
            let header = self.header(Some(&self.data(&mut |_| Ok(()))?))?;
            file.write_all(&header).map_err(failed)?;
            return self.data(&mut |piece| file.write_all(piece).map_err(failed)).map(drop);
        };
        // Placeholders of the same length reserve room in the header until the checksums are known.
        file.write_all(&self.header(Some(&vec![Hasher::new(); self.tensors.len()]))?).map_err(failed)?;
        let header = self.header(Some(&self.data(&mut |piece| file.write_all(piece).map_err(failed))?))?;
        file.seek(SeekFrom::Start(start)).and_then(|_| file.write_all(&header)).map_err(failed)
    }

    /// Writes version 1 of the format, which has no checksums.
    pub fn write_unchecked(&self, sink: Sink<'_>) -> Result<()> {
        sink(&self.header(None)?)?;
        self.stored().try_for_each(|(_, item)| (item.read)(sink))
    }

    /// Gives the tensors in the order of their bytes. With the widest dtypes first and the header padded, every tensor
    /// is aligned for readers that map the file.
    fn stored(&self) -> impl Iterator<Item = (&String, &Item<'_>)> {
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_by_key(|(_, item)| Reverse(item.dtype.bitsize()));
        tensors.into_iter()
    }

    /// Gives `sink` the bytes of all tensors, and returns their checksums in the order of those bytes.
    fn data(&self, sink: Sink<'_>) -> Result<Vec<Hasher>> {
        let write = |(name, item): (&String, &Item<'_>)| {
            let mut crc = checksum::begin(&json!([name, item.dtype, item.shape]));
            (item.read)(&mut |piece| sink(piece).map(|()| crc.update(piece))).map(|()| crc)
        };
        self.stored().map(write).collect()
    }

    fn header(&self, checksums: Option<&[Hasher]>) -> Result<Vec<u8>> {
        let signed = |crc: Hasher| checksum::KEYS.map(String::from).into_iter().zip(checksum::fields(crc));
        let mut metadata: Map<_, _> = match (self.metadata.get(STRUCTURE_KEY), checksums) {
            (Some(text), Some(_)) => signed(checksum::begin(&json!([text]))).collect(),
            (Some(_), None) => Map::from_iter([(checksum::KEYS[0].into(), json!("1"))]),
            (None, _) => Map::new(),
        };
        metadata.extend(self.metadata.iter().map(|(key, text)| (key.clone(), json!(text))));
        let mut header = Map::from_iter((!metadata.is_empty()).then(|| (METADATA_KEY.into(), metadata.into())));
        header.extend(self.tensors.keys().map(|name| (name.clone(), Value::Null)));
        let mut end = 0usize;
        for (at, (name, Item { dtype, shape, .. })) in self.stored().enumerate() {
            let (begin, axes) = (end, shape.len());
            ensure!(name != METADATA_KEY, Value, "no tensor can have the name {METADATA_KEY}");
            ensure!(axes <= MOST_AXES, Value, "{} has {axes} axes, and the limit is {MOST_AXES}", quoted(name));
            end = end.saturating_add(shape.iter().fold(dtype.bitsize(), |bits, &len| bits.saturating_mul(len)) / 8);
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [begin, end]});
            checksums
                .into_iter()
                .flat_map(|all| signed(all[at].clone()))
                .for_each(|(key, text)| header[name][key] = text);
        }
        let mut text = Value::Object(header).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        let [len, limit] = [text.len(), MOST_HEADER_BYTES].map(commas);
        ensure!(
            text.len() <= MOST_HEADER_BYTES,
            Value,
            "the names, strings and numbers take {len} bytes, and the limit is {limit}; put long lists of numbers in tensors"
        );
        Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
    }
}
