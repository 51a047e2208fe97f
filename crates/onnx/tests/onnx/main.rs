//! Tests of importing, editing and saving ONNX files. They are one binary, since each binary must link the engine.

mod artifacts;
mod external_data;
mod files;
mod models;
mod operators;
mod types;
