//! The element types of a byte or less, whose elements are held as codes.

use pelton_onnx::{pack, unpack};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Result, raise};

fn check_bits(bits: usize) -> Result<()> {
    if !(1..=8).contains(&bits) {
        raise!(Value, "a code has 1 to 8 bits, not {bits}");
    }
    Ok(())
}

#[pyfunction]
pub fn pack_codes<'py>(py: Python<'py>, codes: &[u8], bits: usize) -> Result<Bound<'py, PyBytes>> {
    check_bits(bits).map(|()| PyBytes::new(py, &pack(codes, bits)))
}

#[pyfunction]
pub fn unpack_codes<'py>(py: Python<'py>, packed: &[u8], bits: usize, count: usize) -> Result<Bound<'py, PyBytes>> {
    check_bits(bits)?;
    if count > packed.len() * 8 / bits {
        raise!(Value, "{} bytes do not hold {count} codes of {bits} bits", packed.len());
    }
    Ok(PyBytes::new(py, &unpack(packed, bits, count)))
}
