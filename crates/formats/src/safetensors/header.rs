//! Parsing a header, and checking all that it claims before any tensor is read.

use std::ops::Range;

use indexmap::IndexMap;
use pelton_ir::{Result, bail, ensure, error};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::json::{self, brief, commas, quoted};
use super::{DTYPES, Dtype, METADATA_KEY, MOST_AXES, MOST_HEADER_BYTES, checksum};

pub(super) struct Header {
    pub metadata: IndexMap<String, String>,
    pub entries: IndexMap<String, Entry>,
    /// The offset in the file at which the tensors' bytes begin.
    pub end: usize,
}

/// What the header says of one tensor.
pub struct Entry {
    pub dtype: Dtype,
    /// The dtype's name in Pelton, NumPy or ml_dtypes.
    pub dtype_name: &'static str,
    pub shape: Vec<usize>,
    /// Where its bytes are, among those that follow the header.
    pub(super) range: Range<usize>,
    pub(super) checksum: checksum::Fields,
}

/// Refuses what the first bytes and the length of a file show to be no safetensors file. Gives the header's end.
pub(super) fn check_opening(opening: &[u8], len: u64) -> Result<usize> {
    let opening = &opening[..opening.len().min(256)];
    // The length of a valid header can match the magic bytes of another format, so those only word a refusal.
    let refuse = |cause: String| match other_format(opening) {
        Some(format) => Err(error!(Value, "it is not a safetensors file, but {format}")),
        None => Err(error!(Value, "{cause}")),
    };
    ensure!(len > 0, Value, "the file is empty");
    let Some((size, text)) = opening.split_first_chunk() else {
        return refuse(format!("the file is cut short: it has only {len} bytes"));
    };
    if text.trim_ascii_start().first().is_some_and(|&first| first != b'{') {
        let start = opening[..opening.len().min(16)].escape_ascii();
        return refuse(format!("it is not a safetensors file, or is corrupt: it begins with b'{start}'"));
    }
    let size = usize::try_from(u64::from_le_bytes(*size)).unwrap_or(usize::MAX);
    let [claimed, limit, has] = [size, MOST_HEADER_BYTES, len as usize].map(commas);
    if size > MOST_HEADER_BYTES {
        return refuse(format!("the header is corrupt: it claims {claimed} bytes, and the limit is {limit}"));
    }
    ensure!(
        8 + size as u64 <= len,
        Value,
        "the file is cut short: it has {has} bytes, but its header claims {claimed}"
    );
    Ok(8 + size)
}

/// Names the formats that people mistake for safetensors, each with what to do about it.
fn other_format(opening: &[u8]) -> Option<String> {
    const CONVERT: &str = "load it with the library that wrote it, and save it with the safetensors package";
    let text = String::from_utf8_lossy(opening);
    let compact = text.trim_start_matches('\u{feff}').replace(char::is_whitespace, "");
    Some(match opening {
        _ if text.starts_with("version https://git-lfs") => {
            "a Git LFS pointer; run `git lfs pull` to get the real file".into()
        }
        _ if text.trim_start_matches("../").starts_with(".git/annex/") || text.starts_with("/annex/objects/") => {
            "a git-annex pointer; run `git annex get` to get the real file".into()
        }
        _ if matches!(compact.as_bytes(), [b'<', b'!' | b'?' | b'a'..=b'z' | b'A'..=b'Z', ..]) => {
            "an HTML or XML page; download the raw file instead".into()
        }
        [b'P', b'K', 3, 4, ..] => {
            format!("a ZIP archive, such as an .npz or one with a pickle, which is not loaded here; {CONVERT}")
        }
        [0x80, 2..=5, ..] => {
            format!("a pickle, which is never loaded as it can run code; {CONVERT}")
        }
        [0x1f, 0x8b, ..] => "compressed with gzip; unpack it first".into(),
        _ if opening.starts_with(b"\x93NUMPY") => "a NumPy file; read it with numpy.load".into(),
        _ if opening.starts_with(b"\x89HDF") => format!("an HDF5 file; {CONVERT}"),
        _ if opening.starts_with(b"GGUF") => format!("a GGUF file; {CONVERT}"),
        _ if compact.starts_with("{\"") => {
            "JSON text; if it is the index of a sharded model, load each file that it names".into()
        }
        _ => return None,
    })
}

pub(super) fn parse(file: &[u8]) -> Result<Header> {
    let end = check_opening(file, file.len() as u64)?;
    let text = str::from_utf8(&file[8..end])
        .map_err(|error| error!(Value, "the header is corrupt: byte {} is not UTF-8", error.valid_up_to()))?;
    json::screen(text, "the header")?;
    let mut fields = object(text)?;
    let metadata = fields.shift_remove(METADATA_KEY).filter(|raw| raw.get() != "null").map(parse_metadata);
    let metadata = metadata.transpose()?.unwrap_or_default();
    let entries = fields.into_iter().map(|(name, raw)| parse_entry(&quoted(&name), raw).map(|entry| (name, entry)));
    let entries = entries.collect::<Result<_>>()?;
    check_layout(&entries, file.len() - end)?;
    Ok(Header { metadata, entries, end })
}

fn object(text: &str) -> Result<json::Object<'_>> {
    json::object(text).map_err(|error| error!(Value, "the header is corrupt, as it is not valid JSON: {error}"))
}

fn parse_metadata(raw: &RawValue) -> Result<IndexMap<String, String>> {
    let wrong = || error!(Value, "the header's {METADATA_KEY} must map strings to strings, but is {:.120}", raw.get());
    let fields = if raw.get().starts_with('{') { object(raw.get())? } else { return Err(wrong()) };
    fields.into_iter().map(|(key, text)| Ok((key, serde_json::from_str(text.get()).map_err(|_| wrong())?))).collect()
}

fn parse_entry(name: &str, raw: &RawValue) -> Result<Entry> {
    let fields = if raw.get().starts_with('{') { object(raw.get())? } else { json::Object::new() };
    // No valid field is long, and a long one would take many times its size in memory.
    let short = |key: &str| fields.get(key).map(|raw| raw.get()).filter(|text| text.len() < 1 << 16);
    let field = |key: &str| short(key).and_then(|text| serde_json::from_str::<Value>(text).ok()).unwrap_or_default();
    let [code, axes, offsets] = ["dtype", "shape", "data_offsets"].map(field);
    let (Some(code), Some(sizes), Some([begin, end])) =
        (code.as_str(), axes.as_array(), offsets.as_array().map(|it| &it[..]))
    else {
        bail!(Value, "{name} needs a dtype, a shape and two data_offsets, not {:.120}", raw.get());
    };
    let known =
        serde_json::from_value(json!(code)).ok().and_then(|dtype: Dtype| DTYPES.iter().find(|row| row.0 == dtype));
    let &(dtype, dtype_name) = known.ok_or_else(|| error!(Value, "{name} has the unknown dtype {}", quoted(code)))?;
    ensure!(sizes.len() <= MOST_AXES, Value, "{name} has {} axes, and the limit is {MOST_AXES}", sizes.len());
    let size = |value: &Value| usize::try_from(value.as_i64()?).ok();
    // A size of zero must not hide others whose product overflows.
    let is_possible = |shape: &Vec<usize>| {
        let bytes = shape.iter().try_fold(dtype.bitsize().div_ceil(8), |bytes, &len| bytes.checked_mul(len.max(1)));
        bytes.is_some_and(|bytes| bytes <= isize::MAX as usize)
    };
    let (shape, axes) = (sizes.iter().map(size).collect::<Option<Vec<_>>>().filter(is_possible), brief(&axes));
    let shape = shape.ok_or_else(|| error!(Value, "{name} has the impossible shape {axes}"))?;
    let bits = shape.iter().product::<usize>() as u128 * dtype.bitsize() as u128;
    ensure!(bits.is_multiple_of(8), Value, "{name} is {code} of shape {axes}, which ends in the middle of a byte");
    let needed = (bits / 8) as usize;
    let Some(begin) = size(begin).filter(|begin| Some(begin + needed) == size(end)) else {
        let (needed, offsets) = (commas(needed), brief(&offsets));
        bail!(Value, "{name} needs {needed} bytes for {code} of shape {axes}, but has offsets {offsets}");
    };
    Ok(Entry { dtype, dtype_name, shape, range: begin..begin + needed, checksum: checksum::KEYS.map(field) })
}

/// The tensors must cover the data exactly, so that a file cannot hide other content or expand as it loads.
fn check_layout(entries: &IndexMap<String, Entry>, available: usize) -> Result<()> {
    let mut ranges: Vec<_> = entries.iter().map(|(name, entry)| (entry.range.start, entry.range.end, name)).collect();
    ranges.sort_unstable();
    let (mut previous, mut covered) = ("", 0);
    for (begin, end, name) in ranges {
        ensure!(begin >= covered, Value, "the bytes of {} and {} overlap", quoted(previous), quoted(name));
        ensure!(begin == covered, Value, "there is a gap of {} bytes before {}", commas(begin - covered), quoted(name));
        (previous, covered) = (name, end);
    }
    let [has, needs] = [available, covered].map(commas);
    ensure!(
        covered <= available,
        Value,
        "the file is cut short: it has {has} of its {needs} bytes of data; copy or download it again"
    );
    ensure!(covered == available, Value, "there are {} stray bytes after the last tensor", commas(available - covered));
    Ok(())
}
