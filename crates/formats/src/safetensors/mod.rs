//! The safetensors format: the length of a header in 8 bytes, the header as JSON, and the tensors' bytes end to end.
//!
//! The `safetensors` crate defines the dtypes. Its reader and writer are not used, because they drop the fields that
//! hold Pelton's checksums, need all of a tensor in memory to write it, and do not say what is wrong with a bad file.

mod checksum;
mod header;
mod json;
mod read;
mod write;

pub use header::Entry;
pub use read::Reader;
pub use safetensors::Dtype;
pub use write::{Contents, Item};

/// The header's key for the metadata, which no tensor can therefore have as its name.
const METADATA_KEY: &str = "__metadata__";
/// The metadata's key for the *structure*: JSON that says how the tensors are nested in dicts and lists.
const STRUCTURE_KEY: &str = "pelton.structure";
const MOST_HEADER_BYTES: usize = 100_000_000;
const MOST_AXES: usize = 32;

/// Each dtype of the format, with its name in Pelton, NumPy or ml_dtypes.
const DTYPES: [(Dtype, &str); 22] = [
    (Dtype::BOOL, "bool"),
    (Dtype::I8, "int8"),
    (Dtype::I16, "int16"),
    (Dtype::I32, "int32"),
    (Dtype::I64, "int64"),
    (Dtype::U8, "uint8"),
    (Dtype::U16, "uint16"),
    (Dtype::U32, "uint32"),
    (Dtype::U64, "uint64"),
    (Dtype::F16, "float16"),
    (Dtype::BF16, "bfloat16"),
    (Dtype::F32, "float32"),
    (Dtype::F64, "float64"),
    (Dtype::C64, "complex64"),
    (Dtype::F8_E4M3, "float8_e4m3fn"),
    (Dtype::F8_E4M3FNUZ, "float8_e4m3fnuz"),
    (Dtype::F8_E5M2, "float8_e5m2"),
    (Dtype::F8_E5M2FNUZ, "float8_e5m2fnuz"),
    (Dtype::F8_E8M0, "float8_e8m0fnu"),
    (Dtype::F6_E2M3, "float6_e2m3fn"),
    (Dtype::F6_E3M2, "float6_e3m2fn"),
    (Dtype::F4, "float4_e2m1fn"),
];
