//! Reads a checkpoint. The `flatbuffers` verifier checks each offset just before it is followed, so the reader needs
//! neither generated code nor `unsafe`. The patterns that take tables apart list their fields in the schema's order.

use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, pod_read_unaligned};
use bytes::Bytes;
use flatbuffers::{
    InvalidFlatbuffer, SimpleToVerifyInSlice, Vector, Verifiable, Verifier, VerifierOptions,
    field_index_to_field_offset,
};
use pelton_ir::{DType, Error, Result, Shape, TensorType, bail, ensure, error};
use pelton_runtime::sync::poll;
use pelton_tensor::Tensor;

use super::{ByName, Checkpoint, Group, IDENTIFIER, MARK, VERSION, element_code};
use crate::source::Sources;

const TRAILER_BYTES: usize = MARK.len() + 8;
const MOST_AXES: usize = 32;
/// Many offsets may point to one long vector. So that a small file cannot fill the memory, reading stops at this
/// multiple of the file's length.
const MOST_EXPANSION: usize = 4;

/// `data_path` is called only if the checkpoint has a data file, and says where that is.
pub fn read(path: &Path, data_path: impl FnOnce() -> Result<PathBuf>) -> Result<Checkpoint> {
    let mut sources = Sources::default();
    let bytes = sources.read(path, |opening, _| {
        let is_checkpoint = opening.get(4..8) == Some(IDENTIFIER);
        ensure!(is_checkpoint, Value, "it is not a checkpoint of ONNX Runtime's, which has ODTC at byte 4");
        Ok(())
    })?;
    let checksums = stored_checksums(&bytes);
    let is_intact =
        checksums.map_or(Ok(true), |[own, _]| matches(&sources, &bytes[..bytes.len() - TRAILER_BYTES], own))?;
    ensure!(is_intact, Value, "it is damaged: its checksum does not match; use another copy");

    let max_apparent_size = bytes.len().saturating_mul(MOST_EXPANSION);
    let options = VerifierOptions { max_apparent_size, max_tables: usize::MAX, ..Default::default() };
    let verifier = Verifier::new(&options, &bytes);
    let mut reader = Reader { bytes: &bytes, verifier, sources, data: None, unclaimed: 0 };
    let checkpoint = reader.checkpoint(data_path)?;
    if let (Some(data), Some([_, expected])) = (reader.data, checksums) {
        let is_own = matches(&reader.sources, &data, expected)?;
        ensure!(is_own, Value, "it is damaged, or belongs to another checkpoint: its checksum does not match");
    }
    Ok(checkpoint)
}

/// Tells whether the trailer of the checkpoint at `path` has the checksum of the file at `data`.
pub fn uses_data_file(path: &Path, data: &Path) -> Result<bool> {
    let mut sources = Sources::default();
    let Some([_, expected]) = stored_checksums(&sources.read(path, |_, _| Ok(()))?) else { return Ok(false) };
    sources.read(data, |_, _| Ok(())).and_then(|data| matches(&sources, &data, expected))
}

/// Gives the checksums of the FlatBuffer and of the data file, if the bytes end with a trailer.
fn stored_checksums(bytes: &[u8]) -> Option<[u32; 2]> {
    bytes.last_chunk::<TRAILER_BYTES>()?.strip_prefix(MARK).map(pod_read_unaligned)
}

fn matches(sources: &Sources, bytes: &[u8], checksum: u32) -> Result<bool> {
    let mut hasher = crc32fast::Hasher::new();
    sources.read_in_pieces(bytes, &mut |piece| {
        hasher.update(piece);
        Ok(poll()?)
    })?;
    Ok(hasher.finalize() == checksum)
}

fn damaged(cause: InvalidFlatbuffer, bytes: &[u8]) -> Error {
    match cause {
        InvalidFlatbuffer::RangeOutOfBounds { range, .. } => {
            let (size, start, has) = (range.len(), range.start, bytes.len());
            error!(Value, "it is cut short or damaged: it points to {size} bytes at {start}, but has {has}")
        }
        InvalidFlatbuffer::ApparentSizeTooLarge => {
            error!(Value, "it is damaged: it points to the same bytes again and again")
        }
        _ => error!(Value, "it is cut short or damaged: {}", cause.to_string().trim_end()),
    }
}

fn unique<T>(items: impl Iterator<Item = Result<(String, T)>>) -> Result<ByName<T>> {
    let mut map = ByName::new();
    for item in items {
        let (name, value) = item?;
        ensure!(
            map.insert(name.clone(), value).is_none(),
            Value,
            "it is damaged: it has '{}' twice",
            name.escape_debug()
        );
    }
    Ok(map)
}

/// The position of a field in the buffer. It is None for a field that the writer left out, which reads as empty.
type Field = Option<usize>;

struct Reader<'a> {
    bytes: &'a [u8],
    verifier: Verifier<'a, 'a>,
    sources: Sources,
    data: Option<Bytes>,
    /// Tensors do not overlap, so together they may not claim more bytes than the data file has.
    unclaimed: usize,
}

impl Reader<'_> {
    fn checkpoint(&mut self, data_path: impl FnOnce() -> Result<PathBuf>) -> Result<Checkpoint> {
        let [version, module, groups, properties] = self.table(Some(0))?;
        let version: i32 = self.scalar(version)?;
        let is_known = (1..=VERSION).contains(&version);
        ensure!(is_known, Unsupported, "it has version {version}, but Pelton reads 1 to {VERSION}");
        ensure!(module.is_some(), Value, "it is damaged: it has no parameters");
        let [trained, frozen, is_nominal, has_data_file] = self.table(module)?;
        if self.scalar::<u8>(has_data_file)? != 0 {
            self.unclaimed = self.data.insert(self.sources.read(&data_path()?, |_, _| Ok(()))?).len();
        }
        let is_nominal = self.scalar::<u8>(is_nominal)? != 0;
        let tables =
            self.tables(trained)?.map(|table| (table, true)).chain(self.tables(frozen)?.map(|table| (table, false)));
        let parameter = |(table, trains)| self.tensor(table, is_nominal).map(|(name, value)| (name, (value, trains)));
        let parameters = unique(tables.map(parameter))?;
        let groups = unique(self.tables(groups)?.map(|table| self.group(table)))?;
        let [ints, floats, texts] = self.table(properties)?;
        let (ints, floats, texts) =
            (self.pairs(ints, Self::scalar)?, self.pairs(floats, Self::scalar)?, self.pairs(texts, Self::text)?);
        unique(ints.keys().chain(floats.keys()).chain(texts.keys()).map(|name| Ok((name.clone(), ()))))?;
        Ok(Checkpoint { parameters, is_nominal, groups, properties: (ints, floats, texts) })
    }

    fn group(&mut self, table: Field) -> Result<(String, Group)> {
        let [name, step, initial_rate, states] = self.table(table)?;
        let (step, initial_rate) = (self.scalar(step)?, self.scalar(initial_rate)?);
        ensure!((0..1 << 62).contains(&step), Value, "it is damaged: its optimizer has taken {step} steps");
        let moments =
            self.pairs(states, |this, list| unique(this.tables(list)?.map(|each| this.tensor(each, false))))?;
        Ok((self.text(name)?, Group { step, initial_rate, moments }))
    }

    /// Reads a list of tables that each hold a name and a value.
    fn pairs<T>(&mut self, list: Field, read: fn(&mut Self, Field) -> Result<T>) -> Result<ByName<T>> {
        unique(self.tables(list)?.map(|table| {
            let [name, value] = self.table(table)?;
            Ok((self.text(name)?, read(self, value)?))
        }))
    }

    fn tensor(&mut self, table: Field, is_nominal: bool) -> Result<(String, Tensor)> {
        poll()?;
        let [name, _doc, dims, element, raw_data, _strings, data_offset] = self.table(table)?;
        let (name, code) = (self.text(name)?, self.scalar::<i32>(element)?);
        let subject = format!("the tensor '{}'", name.escape_debug());
        let Some(dtype) = DType::ALL.into_iter().find(|&dtype| element_code(dtype) == code) else {
            bail!(Unsupported, "{subject} has ONNX's element type {code}, which Pelton has no dtype for")
        };
        if is_nominal {
            return Ok((name, Tensor::from_bytes(TensorType::new(dtype, [0usize]), &[])?));
        }
        let dims = self.bytes[self.vector::<i64>(dims)?].chunks(8).take(MOST_AXES + 1);
        let dims: Vec<i64> = dims.map(pod_read_unaligned).collect();
        let extent = dims.iter().try_fold(1u64, |product, &len| product.checked_mul(u64::try_from(len).ok()?.max(1)));
        let is_plausible = dims.len() <= MOST_AXES && extent.is_some_and(|extent| extent < 1 << 56);
        ensure!(is_plausible, Value, "it is damaged: {subject} has the shape {dims:?}");
        let size = dims.iter().product::<i64>() as usize * dtype.bytes();
        let bytes = match usize::try_from(data_offset.map_or(Ok(-1), |_| self.scalar::<i64>(data_offset))?) {
            Ok(offset) => &self.claim_data(offset, size)?[..],
            Err(_) => &self.bytes[self.vector::<u8>(raw_data)?],
        };
        ensure!(bytes.len() == size, Value, "it is damaged: {subject} needs {size} bytes, but has {}", bytes.len());
        // A stored bool may be any byte, and the conversion from uint8 makes it 0 or 1.
        let stored = TensorType::new(if dtype == DType::Bool { DType::U8 } else { dtype }, Shape::from_iter(dims));
        stored.check()?;
        Ok((name, self.sources.tensor(stored, bytes)?.astype(dtype)?))
    }

    fn claim_data(&mut self, offset: usize, size: usize) -> Result<Bytes> {
        let Some(data) = self.data.as_ref().filter(|data| size <= self.unclaimed && offset + size <= data.len()) else {
            bail!(Value, "it is cut short or damaged: there are no {size} bytes of external data at {offset}")
        };
        self.unclaimed -= size;
        Ok(data.slice(offset..offset + size))
    }

    fn follow(&mut self, at: usize) -> Result<usize> {
        Ok(at.saturating_add(self.verifier.get_uoffset(at).map_err(|cause| damaged(cause, self.bytes))? as usize))
    }

    /// Gives the first `N` fields of the table that a field points to.
    fn table<const N: usize>(&mut self, field: Field) -> Result<[Field; N]> {
        let mut fields = [None; N];
        let Some(at) = field.map(|at| self.follow(at)).transpose()? else { return Ok(fields) };
        let mut table = self.verifier.visit_table(at).map_err(|cause| damaged(cause, self.bytes))?;
        for (slot, field) in (0..).zip(&mut fields) {
            *field = table.deref(field_index_to_field_offset(slot)).map_err(|cause| damaged(cause, self.bytes))?;
        }
        table.finish();
        Ok(fields)
    }

    fn scalar<T: Pod + Verifiable>(&mut self, field: Field) -> Result<T> {
        let Some(at) = field else { return Ok(T::zeroed()) };
        T::run_verifier(&mut self.verifier, at).map_err(|cause| damaged(cause, self.bytes))?;
        Ok(pod_read_unaligned(&self.bytes[at..at + size_of::<T>()]))
    }

    /// Gives the range of bytes that holds the elements of the vector that a field points to.
    fn vector<T: SimpleToVerifyInSlice>(&mut self, field: Field) -> Result<Range<usize>> {
        let Some(at) = field.map(|at| self.follow(at)).transpose()? else { return Ok(0..0) };
        Vector::<T>::run_verifier(&mut self.verifier, at).map_err(|cause| damaged(cause, self.bytes))?;
        Ok(at + 4..at + 4 + self.scalar::<u32>(Some(at))? as usize * size_of::<T>())
    }

    fn tables(&mut self, field: Field) -> Result<impl Iterator<Item = Field> + use<>> {
        Ok(self.vector::<u32>(field)?.step_by(4).map(Some))
    }

    fn text(&mut self, field: Field) -> Result<String> {
        String::from_utf8(self.bytes[self.vector::<u8>(field)?].into())
            .map_err(|_| error!(Value, "it is damaged: a name or a string in it is not UTF-8"))
    }
}
