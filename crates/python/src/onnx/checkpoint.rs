//! Converts training checkpoints between Rust's types and Python's dicts and tuples.

use std::path::PathBuf;

use pelton_formats::checkpoint::{self, ByName, Checkpoint, Group, Properties};
use pyo3::prelude::*;

use crate::arguments::{Object, TensorArg};
use crate::autograd::same;
use crate::error::{Raised, Result};
use crate::exchange::sink;
use crate::tensor::PyTensor;

/// These are the fields of a [`Checkpoint`], in order, with each [`Group`] as a tuple too.
type Parts<T> = (ByName<(T, bool)>, bool, ByName<(i64, f32, ByName<ByName<T>>)>, Properties);

fn map<A, B>(items: ByName<A>, convert: impl Fn(A) -> B) -> ByName<B> {
    items.into_iter().map(|(name, item)| (name, convert(item))).collect()
}

#[pyfunction]
pub fn read_checkpoint(path: PathBuf, data_path: &Object<'_>) -> Result<Parts<PyTensor>> {
    let found =
        checkpoint::read(&path, || data_path.call0().and_then(|path| path.extract()).map_err(|e| Raised::from(e).0))?;
    let groups = map(found.groups, |group| (group.step, group.initial_rate, map(group.moments, |own| map(own, same))));
    Ok((map(found.parameters, |(value, trains)| (same(value), trains)), found.is_nominal, groups, found.properties))
}

#[pyfunction]
pub fn write_checkpoint(
    parts: Parts<TensorArg>,
    most_inline: usize,
    write: &Object<'_>,
    write_data: &Object<'_>,
) -> Result<()> {
    let (parameters, is_nominal) = (map(parts.0, |(value, trains)| (value.0, trains)), parts.1);
    let groups = map(parts.2, |(step, initial_rate, moments)| Group {
        step,
        initial_rate,
        moments: map(moments, |own| map(own, |moment| moment.0)),
    });
    let contents = Checkpoint { parameters, is_nominal, groups, properties: parts.3 };
    Ok(checkpoint::write(&contents, most_inline, &mut sink(write), &mut sink(write_data))?)
}

#[pyfunction]
pub fn checkpoint_uses_data_file(path: PathBuf, data: PathBuf) -> Result<bool> {
    Ok(checkpoint::uses_data_file(&path, &data)?)
}
