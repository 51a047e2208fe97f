//! ONNX Runtime's training checkpoint: a FlatBuffer with the schema `ort_training_checkpoint.fbs`.
//!
//! A FlatBuffer holds at most 2 GiB, so a large checkpoint keeps some tensors in a second file, the data file.
//! The format has no checksum, so Pelton appends a trailer: [`MARK`], the CRC-32 of the FlatBuffer, and that of the
//! data file. No offset points to the trailer, so ONNX Runtime ignores it.

mod read;
mod write;

use std::collections::BTreeMap;

use pelton_ir::DType;
use pelton_tensor::Tensor;

pub use self::read::{read, uses_data_file};
pub use self::write::write;

const IDENTIFIER: &[u8; 4] = b"ODTC";
/// Version 2 added nominal checkpoints and the data file.
const VERSION: i32 = 2;
const MARK: &[u8; 12] = b"pelton.crc32";

/// The file names each dtype by its number in ONNX's `TensorProto.DataType`.
fn element_code(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 1,
        DType::U8 => 2,
        DType::I8 => 3,
        DType::U16 => 4,
        DType::I16 => 5,
        DType::I32 => 6,
        DType::I64 => 7,
        DType::Bool => 9,
        DType::F16 => 10,
        DType::F64 => 11,
        DType::U32 => 12,
        DType::U64 => 13,
        DType::BF16 => 16,
    }
}

pub type ByName<T> = BTreeMap<String, T>;

#[derive(Default)]
pub struct Checkpoint {
    /// Each parameter has its value, and whether it trains.
    pub parameters: ByName<(Tensor, bool)>,
    /// A nominal checkpoint stores only the names and dtypes of its parameters, which are read as empty tensors.
    pub is_nominal: bool,
    pub groups: ByName<Group>,
    pub properties: Properties,
}

/// The state of an optimizer.
pub struct Group {
    pub step: i64,
    pub initial_rate: f32,
    /// The outer key is the name of the parameter, and the inner key that of the moment.
    pub moments: ByName<ByName<Tensor>>,
}

/// The user's own values, such as the epoch, are integers, floats or strings. No name is in two of the maps.
pub type Properties = (ByName<i64>, ByName<f32>, ByName<String>);
