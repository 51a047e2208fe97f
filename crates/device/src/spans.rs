//! What the profiler is told of an operation.

use std::borrow::Cow;

use pelton_ir::{Op, Site, TensorType};
use pelton_runtime::profile::Details;

use crate::Load;

/// Of a fused operation's name.
const MOST_NAMED_STEPS: usize = 4;

#[cold]
pub fn of_kernel(op: &Op, operands: &[&TensorType], results: &[&TensorType], site: Option<&Site>) -> Details {
    let listed = |types: &[&TensorType]| types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    Details {
        name: name(op),
        site: site.cloned(),
        note: format!("{} -> {}", listed(operands), listed(results)),
        flops: op.multiply_adds(operands, results[0]).saturating_mul(2),
        bytes: Load::of(op, operands, results.iter().copied()).bytes,
    }
}

fn name(op: &Op) -> Cow<'static, str> {
    let Op::Fused(fused) = op else { return op.name().into() };
    let mut names = Vec::new();
    for step in fused.steps().iter().filter(|step| !step.inputs.is_empty()) {
        names.extend(Some(step.op.name()).filter(|name| !names.contains(name)));
    }
    if names.len() > MOST_NAMED_STEPS {
        names.splice(MOST_NAMED_STEPS.., ["..."]);
    }
    names.join("+").into()
}
