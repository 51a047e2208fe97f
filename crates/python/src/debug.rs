//! The profiler, and the observer of values.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use pelton_ir::Graph;
use pelton_runtime::profile::{self, Details, Span};
use pelton_tensor::observe::{self, Observation};
use pyo3::prelude::*;

use crate::arguments::TensorArg;
use crate::autograd::same;
use crate::error::{Result, call_back, exception};
use crate::tensor::PyTensor;

crate::forward! {
    profile_clock() -> u64 => nanoseconds(Instant::now());
    set_profiling(is_on: bool) => profile::set_on(is_on);
    step() -> u64 => profile::step();
}

fn nanoseconds(time: Instant) -> u64 {
    static ORIGIN: OnceLock<Instant> = OnceLock::new();
    time.saturating_duration_since(*ORIGIN.get_or_init(Instant::now)).as_nanos() as u64
}

type Flat = (String, String, Option<String>, String, usize, usize, u64, Option<String>, u64, u64, u64);

/// Takes the recorded spans, and also gives the number of those that were dropped.
#[pyfunction]
pub fn take_spans() -> (Vec<Flat>, usize) {
    let flat = |Span { category, details: Details { name, site, note, flops, bytes }, row, step, began, ended }| {
        let [site, row_name] = [site, row.name].map(|text| text.as_deref().map(String::from));
        let (category, [began, ended]) = (format!("{category:?}").to_lowercase(), [began, ended].map(nanoseconds));
        (category, name.into_owned(), site, note, flops, bytes, row.thread, row_name, step, began, ended)
    };
    let recording = profile::take();
    (recording.spans.into_iter().map(flat).collect(), recording.dropped)
}

/// `observer` gets an operation's name, whether it is elementwise, its site, graph and operands, and then its results or its exception.
#[pyfunction]
pub fn set_observer(observer: Option<Py<PyAny>>) {
    let wrapped = |observer: Py<PyAny>| -> observe::Observer {
        Arc::new(move |seen: &Observation<'_>| {
            let tensors = |values: &[pelton_tensor::Tensor]| Vec::from_iter(values.iter().cloned().map(same));
            call_back(|py| {
                let error = seen.outcome.err().map(|error| exception(py, error.clone()));
                let (graph, results) =
                    (seen.graph().ok().map(|it| it.to_bytes()), tensors(seen.outcome.unwrap_or_default()));
                let arguments = (
                    seen.op.name(),
                    seen.op.is_elementwise(),
                    seen.site.as_deref(),
                    graph,
                    tensors(seen.operands),
                    results,
                    error,
                );
                Ok(observer.call1(py, arguments).map(drop)?)
            })
        })
    };
    observe::set_observer(observer.map(wrapped));
}

#[pyfunction]
pub fn replay(graph: &[u8], operands: Vec<TensorArg>) -> Result<Vec<PyTensor>> {
    let operands: Vec<_> = operands.iter().map(|operand| &operand.0).collect();
    Ok(observe::replay(&Graph::from_bytes(graph)?, &operands)?.into_iter().map(same).collect())
}
