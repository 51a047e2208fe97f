//! ONNX models. Each operator is lowered to tensor operations, so one walk over a graph serves for running it eagerly,
//! for compiling it and for training it.
//!
//! A [`File`] is what was stored, and a [`Model`] is its checked graph. A [`Session`] runs a model whose weights are
//! fixed, and a [`Trainable`] holds them in handles.

#![forbid(unsafe_code)]

pub mod artifacts;
mod export;
mod file;
mod graph;
mod ops;
mod quantize;
mod session;
mod train;
mod value;

pub use export::{Export, Input};
pub use file::tensor::{pack, unpack};
pub use file::{Dialect, File, Metadata, Saved, Supplied};
pub use graph::{Dimension, Example, Model, Port, Problem, ValueType};
pub use ops::{NEWEST_OPSET, operator_names};
pub use quantize::Ranges;
pub use session::{Options, Session, Stop};
pub use train::{Current, Phase, QuantizedLayer, Role, Trainable, Weight, fixed_value};
pub use value::{Element, Narrow, Sequence, Sparse, Table, Value};

#[cfg(target_endian = "big")]
compile_error!("ONNX stores numbers little-endian, and they are used as they are");
