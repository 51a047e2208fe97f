//! Values in Python: a Tensor, a list for a sequence, None for an empty optional, or a tuple that begins with the name
//! of an element type that tensors lack, and goes on with the codes, or with the shape and the strings.
//! A sparse tensor, which only goes in, is `("sparse", shape, values, coordinates)`.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::Size;
use pelton_onnx::{Element, Model, Sparse, Table, Value};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::{Object, TensorArg};
use crate::autograd::same;
use crate::error::{Result, raise};

pub fn from_python(object: &Object<'_>) -> Result<Value> {
    if object.is_none() {
        return Ok(Value::Absent);
    }
    if let Ok(items) = object.cast::<PyList>() {
        return Ok(Value::Sequence(items.iter().map(|item| from_python(&item)).collect::<Result<_>>()?));
    }
    let Ok(parts) = object.cast::<PyTuple>() else { return Ok(object.extract::<TensorArg>()?.0.into()) };
    let name: String = parts.get_item(0)?.extract()?;
    if name == "sparse" {
        let (_, shape, values, coordinates): (String, Vec<usize>, TensorArg, TensorArg) = parts.extract()?;
        let sparse = Sparse { values: values.0, coordinates: coordinates.0, shape: shape.into_iter().collect() };
        return Ok(Value::Sparse(Arc::new(sparse)));
    }
    Ok(match Element::all().find(|element| element.numpy_name() == name) {
        Some(Element::Narrow(narrow)) => Value::Codes(parts.get_item(1)?.extract::<TensorArg>()?.0, narrow),
        Some(Element::String) => {
            let (_, shape, items): (String, Vec<usize>, _) = parts.extract()?;
            Value::Strings(Table::new(shape.into_iter().collect(), items)?)
        }
        _ => raise!(DType, "{name:?} is not an element type that tensors lack"),
    })
}

/// By the position of each input that is given.
pub fn feed(model: &Model, given: HashMap<usize, Object<'_>>) -> Result<Vec<Option<Value>>> {
    (0..model.inputs().len()).map(|position| given.get(&position).map(from_python).transpose()).collect()
}

pub fn to_python<'py>(py: Python<'py>, value: &Value) -> Result<Object<'py>> {
    Ok(match value {
        Value::Absent => py.None().into_bound(py),
        Value::Sequence(items) => all_to_python(py, &items.to_vec())?.into_bound_py_any(py)?,
        Value::Codes(codes, _) => (value.element()?.numpy_name(), same(codes.clone())).into_bound_py_any(py)?,
        Value::Strings(table) => {
            let shape: Vec<_> = table.shape().iter().filter_map(Size::constant).collect();
            (Element::String.numpy_name(), shape, table.items()).into_bound_py_any(py)?
        }
        _ => same(value.tensor()?).into_bound_py_any(py)?,
    })
}

pub fn all_to_python<'py>(py: Python<'py>, values: &[Value]) -> Result<Vec<Object<'py>>> {
    values.iter().map(|value| to_python(py, value)).collect()
}
