//! Looks over a file before anything is allocated for it: whether it is ONNX at all, whole, and within the limits.

use pelton_ir::{Result, bail, ensure, error};
use prost::encoding::decode_varint;

/// Protobuf's own limit.
pub const MOST_BYTES: usize = i32::MAX as usize;
/// Of nested messages. A subgraph takes three levels.
const MOST_DEPTH: usize = 96;
/// Of names, nodes, attributes and other parts, each of which takes far more memory than its few bytes in the file.
const MOST_PARTS: usize = 5_000_000;

#[derive(Clone, Copy)]
pub enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    ValueInfo,
    Type,
    InnerType,
    TensorType,
    Shape,
}

impl Message {
    /// The kind of message that a field holds, if loading looks into it.
    pub fn field(self, tag: u64) -> Option<Self> {
        use Message::*;
        Some(match (self, tag) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Graph | Attribute, 5) | (Sparse, 1 | 2) => Tensor,
            (Graph, 15) | (Attribute, 22) => Sparse,
            (Graph, 11 | 12) => ValueInfo,
            (ValueInfo, 2) | (InnerType, 1) => Type,
            (Type, 4 | 9) => InnerType,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            _ => return None,
        })
    }
}

/// Refuses what the first bytes and the length of a file show to be no model.
pub fn screen_opening(opening: &[u8], len: u64) -> Result<()> {
    ensure!(len > 0, Value, "it is empty");
    if let Some(kind) = other_kind(opening) {
        bail!(Value, "it is not an ONNX model, but {kind}");
    }
    ensure!(len <= MOST_BYTES as u64, Value, "it is over protobuf's limit of 2 GiB; larger models use external data");
    Ok(())
}

pub fn screen(bytes: &[u8]) -> Result<()> {
    screen_opening(bytes, bytes.len() as u64)?;
    // Writers put the IR version first.
    Screen { file: bytes, parts: 0 }.message(bytes, Message::Model, 0).map_err(|error| match bytes[0] {
        0x08 => error,
        _ => {
            error!(Value, "it is not an ONNX model: it begins with \"{}\"", bytes[..bytes.len().min(24)].escape_ascii())
        }
    })
}

fn other_kind(bytes: &[u8]) -> Option<&'static str> {
    let head = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&head).trim_ascii_start();
    let at = |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    Some(match () {
        () if text.starts_with(b"version https://git-lfs") => "a Git LFS pointer; get the model with `git lfs pull`",
        () if text.starts_with(b"<!doctype html") || text.starts_with(b"<html") => {
            "an HTML page; download the file itself, not the page about it"
        }
        () if at(4, b"\0\0\0\0{") => "a safetensors file, which holds weights and no graph; pt.load reads those",
        () if at(0, b"PK\x03\x04") => "a zip archive, such as a PyTorch checkpoint; unpack or export it first",
        () if at(0, b"\x1f\x8b") => "a gzip archive; unpack it first",
        () if at(0, b"GGUF") => "a GGUF file",
        () if at(4, b"ORTM") => "in ONNX Runtime's own .ort format; use the .onnx file that it was made from",
        () if at(4, b"TFL3") => "a TensorFlow Lite model",
        () if text.starts_with(b"{") => "JSON text",
        () => return None,
    })
}

struct Screen<'a> {
    file: &'a [u8],
    parts: usize,
}

impl Screen<'_> {
    fn message(&mut self, mut rest: &[u8], message: Message, depth: usize) -> Result<()> {
        ensure!(depth <= MOST_DEPTH, Value, "its parts are nested more than {MOST_DEPTH} deep");
        while !rest.is_empty() {
            let offset = rest.as_ptr().addr() - self.file.as_ptr().addr();
            let corrupt = || error!(Value, "it is corrupt or cut short at byte {offset}");
            let key = decode_varint(&mut rest).ok().filter(|key| key >> 3 != 0).ok_or_else(corrupt)?;
            let len = match key & 7 {
                0 => decode_varint(&mut rest).map(|_| 0).map_err(|_| corrupt())?,
                1 => 8,
                2 => decode_varint(&mut rest).map_err(|_| corrupt())?,
                5 => 4,
                _ => return Err(corrupt()),
            };
            let Some((field, after)) = usize::try_from(len).ok().and_then(|len| rest.split_at_checked(len)) else {
                ensure!(
                    depth > 0,
                    Value,
                    "it is cut short: the part at byte {offset} needs {len} bytes, but only {} follow; download it again",
                    rest.len()
                );
                return Err(corrupt());
            };
            rest = after;
            if key & 7 == 2 {
                self.parts += 1;
                ensure!(self.parts <= MOST_PARTS, Value, "it has more than {MOST_PARTS} nodes, names and other parts");
                message.field(key >> 3).map_or(Ok(()), |inner| self.message(field, inner, depth + 1))?;
            }
        }
        Ok(())
    }
}
