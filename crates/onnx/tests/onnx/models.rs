//! Writes ONNX files by the field numbers of onnx.proto, independently of the crate's own messages, and runs them.

use std::sync::Arc;

use pelton_ir::Result;
use pelton_onnx::{Dialect, File, Model, Options, Session, Stop, Supplied, Value};
use pelton_tensor::Tensor;
use prost::encoding::{bytes, int64};

pub const FLOAT: i64 = 1;
pub const INT64: i64 = 7;
pub const BOOL: i64 = 9;
pub const DOUBLE: i64 = 11;

/// Encoded fields. Concatenating two of these merges them into one message.
pub type Fields = Vec<u8>;

pub fn int(tag: u32, value: i64) -> Fields {
    let mut encoded = Vec::new();
    int64::encode(tag, &value, &mut encoded);
    encoded
}

pub fn sized(tag: u32, contents: impl AsRef<[u8]>) -> Fields {
    let mut encoded = Vec::new();
    bytes::encode(tag, &contents.as_ref().to_vec(), &mut encoded);
    encoded
}

pub fn model(opset: i64, graph: &[Fields]) -> Vec<u8> {
    let microsoft = [sized(1, "com.microsoft"), int(2, 1)].concat();
    [int(1, 8), sized(8, int(2, opset)), sized(8, microsoft), sized(7, graph.concat())].concat()
}

/// `text` has the form `"a b = Op c d"`. An operator with a dot in its name has its domain in front.
pub fn node(text: &str, attributes: &[Fields]) -> Fields {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let op = words.next().unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    let names = words.map(|name| sized(1, name)).chain(outputs.split(' ').map(|name| sized(2, name)));
    sized(1, [names.flatten().collect(), sized(4, op), sized(7, domain), attributes.concat()].concat())
}

pub fn int_attribute(name: &str, value: i64) -> Fields {
    sized(5, [sized(1, name), int(3, value), int(20, 2)].concat())
}

pub fn graph_attribute(name: &str, graph: &[Fields]) -> Fields {
    sized(5, [sized(1, name), sized(6, graph.concat()), int(20, 5)].concat())
}

/// Each word of `shape` is a number, or the name of an open size.
fn port(name: &str, element: i64, shape: &str) -> Fields {
    let dimension = |word: &str| sized(1, word.parse().map_or_else(|_| sized(2, word), |len| int(1, len)));
    let shape: Fields = shape.split_whitespace().flat_map(dimension).collect();
    [sized(1, name), sized(2, sized(1, [int(1, element), sized(2, shape)].concat()))].concat()
}

pub fn input(name: &str, element: i64, shape: &str) -> Fields {
    sized(11, port(name, element, shape))
}

pub fn output(name: &str, element: i64, shape: &str) -> Fields {
    sized(12, port(name, element, shape))
}

pub fn untyped_output(name: &str) -> Fields {
    sized(12, sized(1, name))
}

/// `data` has the fields that hold the elements, or say where they are.
pub fn initializer(name: &str, element: i64, dims: &[i64], data: Fields) -> Fields {
    sized(5, [dims.iter().flat_map(|&len| int(1, len)).collect(), int(2, element), sized(8, name), data].concat())
}

pub fn raw(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn floats(name: &str, values: &[f32]) -> Fields {
    initializer(name, FLOAT, &[values.len() as i64], sized(9, raw(values)))
}

pub fn import(bytes: &[u8], dialect: Dialect) -> Result<Arc<File>> {
    File::from_bytes(bytes, None, Supplied { dialect, ..Default::default() }).map(Arc::new)
}

pub fn checked(file: impl Into<Arc<File>>) -> Result<Model> {
    let model = Model::new(file.into(), None)?;
    model.check_runnable().map(|()| model)
}

/// Gives the message with which the file is refused.
pub fn refusal(bytes: &[u8]) -> String {
    import(bytes, Dialect::Standard).and_then(checked).err().expect("the file must be refused").to_string()
}

#[track_caller]
pub fn assert_says(message: &str, part: &str) {
    assert!(message.contains(part), "{message:?} does not say {part:?}");
}

pub fn saved(file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut sink = |piece: &[u8]| {
        bytes.extend(piece);
        Ok(())
    };
    file.saved("model.onnx", Some(false)).unwrap().write_model(&mut sink).unwrap();
    bytes
}

pub fn tensor<const RANK: usize>(values: &[f32], shape: [usize; RANK]) -> Tensor {
    Tensor::from_slice(values, shape).unwrap()
}

/// Runs the model node by node, and gives its first output.
pub fn run(file: impl Into<Arc<File>>, inputs: &[Tensor]) -> Vec<f32> {
    let options = Options { compiles: false, most_threads: 1, devices: Vec::new(), allows_bfloat16: false };
    let session = Session::new(checked(file).unwrap().into(), options).unwrap();
    let feed = inputs.iter().map(|x| Some(Value::from(x.clone()))).collect();
    session.run(feed, &Stop::default(), false).unwrap()[0].tensor().unwrap().to_vec().unwrap()
}
