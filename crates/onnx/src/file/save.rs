//! Writing a model, with its large tensors in a second file where one would be too long.
//!
//! No tensor's data is put into the messages. They are encoded with a number in its place, and the result is cut into
//! pieces at those numbers. The data is read only as the pieces are written.

use std::collections::HashMap;

use bytes::{Buf, Bytes};
use pelton_formats::source::{Sink, Sources};
use pelton_ir::{Result, ensure};
use prost::Message as _;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

use super::proto::{EXTERNAL, Entry, ModelProto, TensorProto};
use super::screen::{MOST_BYTES, Message};
use super::sites::{Site, sites};
use super::{File, Replacement, tensor};

/// Smaller tensors stay in the model, where shape inference can read them.
const LEAST_EXTERNAL_BYTES: usize = 1024;
/// Each external tensor starts on a page, so that a reader can map it and use it where it lies.
const ALIGNMENT: usize = 4096;
/// The number of the field `TensorProto::raw_data`.
const RAW_DATA: u32 = 9;

enum Piece {
    /// Encoded messages and padding.
    Literal(Vec<u8>),
    /// A tensor's data as it was loaded.
    Stored(Bytes),
    Replaced(Box<Replacement>),
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Literal(bytes) => bytes.len(),
            Self::Stored(bytes) => bytes.len(),
            Self::Replaced(replacement) => replacement.ty().known_bytes(),
        }
    }

    fn write(&self, sources: &Sources, sink: Sink<'_>) -> Result<()> {
        match self {
            Self::Literal(bytes) => sink(bytes),
            Self::Stored(bytes) => sources.read_in_pieces(bytes, sink),
            Self::Replaced(replacement) => replacement.read_in_pieces(sink),
        }
    }
}

/// A model that is ready to be written.
pub struct Saved {
    model: Vec<Piece>,
    /// The name of the file beside the model, and its contents.
    data: Option<(String, Vec<Piece>)>,
    sources: Sources,
}

impl File {
    /// Prepares to write the model as it is. `name` is that of its new file. Unless `external` says otherwise, there is
    /// a second file, for the data, only where one is needed.
    pub fn saved(&self, name: &str, external: Option<bool>) -> Result<Saved> {
        self.saved_with(HashMap::new(), name, external)
    }

    /// Does as [`File::saved`], but with other values at some sites.
    pub(crate) fn saved_with(
        &self,
        mut changed: HashMap<usize, Replacement>,
        name: &str,
        external: Option<bool>,
    ) -> Result<Saved> {
        for (&site, tensor) in &self.supplied {
            changed.entry(site).or_insert_with(|| Replacement::of(tensor));
        }
        Saved::new((*self.proto).clone(), changed, self.sources.clone(), name, external)
    }
}

impl Saved {
    /// `changed` has the values of some sites, and `sources` the files that the others lie in. See [`File::saved`].
    pub(crate) fn new(
        mut model: ModelProto,
        changed: HashMap<usize, Replacement>,
        sources: Sources,
        name: &str,
        external: Option<bool>,
    ) -> Result<Self> {
        let mut contents = take_contents(&mut model, changed)?;
        // With the data in place, the lengths of the messages around it take a few more bytes.
        let bytes = model.encoded_len() + contents.iter().flatten().map(|piece| piece.len() + 32).sum::<usize>();
        let data = match external.unwrap_or(bytes > MOST_BYTES) {
            true => move_out(&mut model, &mut contents, &sources, name)?,
            false => None,
        };
        let model = splice(&model.encode_to_vec(), Message::Model, &mut contents);
        ensure!(
            model.iter().map(Piece::len).sum::<usize>() <= MOST_BYTES,
            Value,
            "the model is over protobuf's limit of 2 GiB without external data"
        );
        Ok(Self { model, data, sources })
    }

    /// The bytes of the model and its data together.
    pub fn size(&self) -> usize {
        self.model.iter().chain(self.data.iter().flat_map(|(_, pieces)| pieces)).map(Piece::len).sum()
    }

    pub fn data_name(&self) -> Option<&str> {
        self.data.as_ref().map(|(name, _)| &**name)
    }

    pub fn write_model(&self, sink: Sink<'_>) -> Result<()> {
        self.model.iter().try_for_each(|piece| piece.write(&self.sources, sink))
    }

    pub fn write_data(&self, sink: Sink<'_>) -> Result<()> {
        self.data.iter().flat_map(|(_, pieces)| pieces).try_for_each(|piece| piece.write(&self.sources, sink))
    }
}

/// Takes the raw data out of the tensors, and leaves in its place its position in the returned list.
fn take_contents(model: &mut ModelProto, mut changed: HashMap<usize, Replacement>) -> Result<Vec<Option<Piece>>> {
    let mut contents = Vec::new();
    let mut take = |tensor: &mut TensorProto, replacement: Option<Replacement>| {
        replacement.iter().for_each(|replacement| tensor::declare(&replacement.ty(), tensor));
        let stored = tensor.raw_data.take().map(Piece::Stored);
        if let Some(piece) = replacement.map(|replacement| Piece::Replaced(replacement.into())).or(stored) {
            tensor.raw_data = Some((contents.len() as u64).to_le_bytes().to_vec().into());
            contents.push(Some(piece));
        }
    };
    for (number, site) in sites(model).into_iter().enumerate() {
        match (site, changed.remove(&number)) {
            (Site::Dense(dense), replacement) => take(dense, replacement),
            (Site::Sparse(sparse), replacement) => {
                replacement.map_or(Ok(()), |replacement| tensor::encode_sparse(&replacement.whole()?, sparse))?;
                sparse.values.iter_mut().chain(&mut sparse.indices).for_each(|part| take(part, None));
            }
        }
    }
    Ok(contents)
}

/// Reads what [`take_contents`] has left as a tensor's raw data.
fn position(mut raw_data: &[u8]) -> usize {
    raw_data.get_u64_le() as usize
}

/// Moves the large contents to a second file. Its name has a hash of them, so that it never replaces a file that an
/// older model needs.
fn move_out(
    model: &mut ModelProto,
    contents: &mut [Option<Piece>],
    sources: &Sources,
    name: &str,
) -> Result<Option<(String, Vec<Piece>)>> {
    let (mut pieces, mut moved, mut end) = (Vec::new(), Vec::new(), 0usize);
    let mut hasher = blake3::Hasher::new();
    for site in sites(model) {
        if let Site::Dense(tensor) = site
            && let Some(position) = tensor.raw_data.as_deref().map(position)
            && let Some(piece) = contents[position].take_if(|piece| piece.len() >= LEAST_EXTERNAL_BYTES)
        {
            piece.write(sources, &mut |bytes| {
                hasher.update(bytes);
                Ok(pelton_runtime::sync::poll()?)
            })?;
            let (offset, len) = (end.next_multiple_of(ALIGNMENT), piece.len());
            pieces.extend([Piece::Literal(vec![0; offset - end]), piece]);
            moved.push((tensor, offset, len));
            end = offset + len;
        }
    }
    // Two models may divide the same bytes in different ways, and then their files differ in the padding.
    pieces.iter().for_each(|piece| _ = hasher.update(&(piece.len() as u64).to_le_bytes()));
    let location = format!("{name}.{}.data", &hasher.finalize().to_hex()[..16]);
    for (tensor, offset, len) in moved {
        let entries = [("location", location.clone()), ("offset", offset.to_string()), ("length", len.to_string())];
        tensor.external_data =
            entries.map(|(key, value)| Entry { key: Some(key.into()), value: Some(value.into()) }).into();
        (tensor.raw_data, tensor.data_location) = (None, Some(EXTERNAL));
    }
    Ok((!pieces.is_empty()).then_some((location, pieces)))
}

/// The encoded message in pieces, with each tensor's contents in place of their position, and the lengths to suit.
fn splice(mut rest: &[u8], message: Message, contents: &mut [Option<Piece>]) -> Vec<Piece> {
    const ENCODED: &str = "the message has just been encoded";
    let (mut pieces, mut literal) = (Vec::new(), Vec::new());
    while !rest.is_empty() {
        let (start, (tag, wire)) = (rest, decode_key(&mut rest).expect(ENCODED));
        let mut field = rest;
        skip_field(wire, tag, &mut rest, DecodeContext::default()).expect(ENCODED);
        let mut payload = || {
            let len = decode_varint(&mut field).expect(ENCODED);
            &field[..len as usize]
        };
        let inner = match (message, tag, message.field(tag.into())) {
            (Message::Tensor, RAW_DATA, _) => Vec::from_iter(contents[position(payload())].take()),
            (_, _, Some(kind)) => splice(payload(), kind, contents),
            _ => {
                literal.extend(&start[..start.len() - rest.len()]);
                continue;
            }
        };
        encode_key(tag, WireType::LengthDelimited, &mut literal);
        encode_varint(inner.iter().map(Piece::len).sum::<usize>() as u64, &mut literal);
        for piece in inner {
            match piece {
                Piece::Literal(bytes) => literal.extend(bytes),
                data => pieces.extend([Piece::Literal(std::mem::take(&mut literal)), data]),
            }
        }
    }
    pieces.push(Piece::Literal(literal));
    pieces
}
