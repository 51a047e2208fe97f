//! Indexing by 0-d integer tensors. As in PyTorch they count as integers, so that `counts[i][j] += 1` reaches `counts`.
//!
//! A trace does not know their values, and so cannot make that view. It refuses a change that would be lost.

use pelton_tensor::ops::Index;
use pelton_tensor::{Handle, trace};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::Object;
use crate::error::Result;

/// Whether the key has tensors, and all of them are 0-d integers.
#[inline]
pub fn is_pick(key: &[Index]) -> bool {
    let mut tensors =
        key.iter().filter_map(|index| if let Index::Tensor(at) = index { Some(at) } else { None }).peekable();
    tensors.peek().is_some() && tensors.all(|at| at.rank() == 0 && at.dtype().is_integer())
}

/// It waits for the indices. One that is out of range gives a late error, as in any other tensor.
pub fn view(x: &Handle, key: &[Index]) -> Result<Handle> {
    let plain = key.iter().map(|index| match index {
        Index::Tensor(at) => Ok(Index::At(at.astype(pelton_ir::DType::I64)?.item::<i64>()?.into())),
        index => Ok(index.clone()),
    });
    Ok(x.index(&plain.collect::<Result<Vec<_>>>()?).or_else(|_| x.index(key))?)
}

/// Tells the trace of a tensor that was picked, or else of one that is assigned to a pick.
pub fn note(tensor: &Object<'_>, is_stored: bool) -> Result<()> {
    static NOTE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if trace::is_active() {
        NOTE.import(tensor.py(), "pelton._tracing.session", "note_pick")?.call1((tensor, is_stored))?;
    }
    Ok(())
}
