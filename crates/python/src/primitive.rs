//! The entry through which Python applies any row of the table of operations, with no glue of its own for each.

use pelton_ir::{Attribute, Op};
use pelton_tensor::Tensor;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::TensorArg;
use crate::error::Result;
use crate::tensor::{PyTensor, wrap};

#[derive(FromPyObject)]
enum AttributeArg {
    Integer(i64),
    Real(f64),
    Text(String),
    Integers(Vec<i64>),
}

/// Gives all results of the primitive or composite with this stored name. The operands are not promoted.
#[pyfunction]
#[pyo3(signature = (name, operands, /, **attributes))]
pub fn primitive(
    name: &str,
    operands: Vec<TensorArg>,
    attributes: Option<&Bound<'_, PyDict>>,
) -> Result<Vec<PyTensor>> {
    let mut given = Vec::new();
    for (key, value) in attributes.into_iter().flatten() {
        let attribute = match value.extract()? {
            AttributeArg::Integer(number) => Attribute::Integers(vec![number]),
            AttributeArg::Real(number) => Attribute::Real(number),
            AttributeArg::Text(text) => Attribute::text(&text),
            AttributeArg::Integers(numbers) => Attribute::Integers(numbers),
        };
        given.push((key.extract()?, attribute));
    }
    let operands: Vec<&Tensor> = operands.iter().map(|operand| &**operand).collect();
    let results = Tensor::primitive(&Op::from_attributes(name, given)?, &operands)?;
    results.into_iter().map(|result| wrap(Ok(result))).collect()
}
