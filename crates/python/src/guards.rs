//! Tells whether the Python state that a trace relies on still holds the very same objects.
//!
//! Each compiled call asks this about every variable and attribute that its trace read. `pelton._jit.guards` makes the
//! records, and looks more closely at the few that have changed.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyMappingProxy, PyTuple};

use crate::arguments::Object;

/// The positions of the records that no longer hold.
///
/// A record is a tuple of lookups `(source, key, value)` and of contents `(container, items)`. A lookup that finds
/// nothing has the value `missing`.
#[pyfunction]
pub fn changed_records(records: &Bound<'_, PyList>, missing: &Object<'_>) -> PyResult<Vec<usize>> {
    let mut changed = Vec::new();
    for (position, record) in records.iter().enumerate() {
        for check in record.cast::<PyTuple>()?.iter_borrowed() {
            if !holds(&*check.cast::<PyTuple>()?, missing)? {
                changed.push(position);
                break;
            }
        }
    }
    Ok(changed)
}

fn holds(check: &Bound<'_, PyTuple>, missing: &Object<'_>) -> PyResult<bool> {
    let (source, second) = (check.get_borrowed_item(0)?, check.get_borrowed_item(1)?);
    if check.len() == 2 {
        return has_items(&source, &*second.cast::<PyTuple>()?);
    }
    Ok(look_up(&source, &second)?.as_ref().unwrap_or(missing).is(check.get_borrowed_item(2)?))
}

/// The source is a dict, the namespace of a class, or a function of the key that raises if there is no value.
fn look_up<'py>(source: &Object<'py>, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    if let Ok(dict) = source.cast::<PyDict>() {
        return dict.get_item(key);
    }
    if source.is_instance_of::<PyMappingProxy>() {
        return source.contains(key)?.then(|| source.get_item(key)).transpose();
    }
    match source.call1((key,)) {
        Err(error) if error.is_instance_of::<PyException>(source.py()) => Ok(None),
        found => found.map(Some),
    }
}

/// The items of a plain dict are its keys and its values by turns.
fn has_items(container: &Object<'_>, items: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let mut expected = items.iter_borrowed();
    let mut is_next = |item: &Object<'_>| expected.next().is_some_and(|expected| item.is(expected));
    if let Ok(dict) = container.cast_exact::<PyDict>() {
        return Ok(2 * dict.len() == items.len() && dict.iter().all(|(key, value)| is_next(&key) && is_next(&value)));
    }
    if let Ok(list) = container.cast::<PyList>() {
        return Ok(list.len() == items.len() && list.iter().all(|item| is_next(&item)));
    }
    for item in container.try_iter()? {
        if !is_next(&item?) {
            return Ok(false);
        }
    }
    Ok(expected.next().is_none())
}
