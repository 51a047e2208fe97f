use pelton_ir::{DType, Result, TensorType, ensure};

use super::{Options, Pull, gradients, record_custom};
use crate::mode::{self, Mode};
use crate::watch::{self, Readings};
use crate::{Tensor, trace};

/// Runs `function`, keeps none of its intermediate values, and runs it again when its gradient is needed.
///
/// The function must reach its inputs through handles. The second run sees what the first one saw in them, the
/// weights and the random stream included, and changes none of them.
pub fn checkpoint(function: impl Fn() -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Result<Vec<Tensor>> {
    if !mode::is_grad_enabled() {
        return function();
    }
    let (outputs, mut readings) = watch::record(&function);
    let mut outputs = outputs?;
    for (_, value) in &mut readings {
        *value = value.unshared()?;
    }
    let inputs: Vec<_> =
        readings.iter().map(|(_, value)| value).filter(|value| value.requires_grad()).cloned().collect();
    let types: Vec<TensorType> = outputs.iter().map(|output| output.ty().clone()).collect();
    let constant: Vec<_> = outputs.iter().map(|output| !output.requires_grad()).collect();
    let autocast = mode::autocast();

    record_custom(&inputs.iter().collect::<Vec<_>>(), &mut outputs, move |pull: &Pull<'_>| {
        let mut readings = readings.clone();
        if trace::is_active() {
            // Otherwise the compiler would merge the second run with the first, and keep its values after all.
            let grads: Vec<_> = pull.grads.iter().flatten().collect();
            for (_, value) in &mut readings {
                *value = Tensor { edge: value.edge.clone(), ..value.detach().behind(&grads)? };
            }
        }
        recompute(&function, readings, autocast, &types, pull.grads)
    });
    outputs.iter_mut().zip(constant).filter(|(_, is_constant)| *is_constant).for_each(|(output, _)| output.edge = None);
    Ok(outputs)
}

/// Runs `function` again on its readings, and pulls `grads` back to each reading that requires a gradient.
pub(crate) fn recompute(
    function: &dyn Fn() -> Result<Vec<Tensor>>,
    mut readings: Readings,
    autocast: Option<DType>,
    types: &[TensorType],
    grads: &[Option<Tensor>],
) -> Result<Vec<Option<Tensor>>> {
    let mut variables = Vec::new();
    for (_, value) in readings.iter_mut().filter(|(_, value)| value.requires_grad()) {
        *value = value.variable()?;
        value.release_variable();
        variables.push(value.clone());
    }
    let create_graph = mode::is_grad_enabled();
    let outputs = watch::replay(readings, || {
        let _mode = Mode { grad: true, autocast }.enter();
        function()
    });
    let outputs = outputs.0?;
    ensure!(
        outputs.len() == types.len() && outputs.iter().zip(types).all(|(output, ty)| output.ty().may_equal(ty)),
        Runtime,
        "the function gave {types:?} at first, but {outputs:?} when it was run again for its gradient"
    );
    let roots = outputs.into_iter().zip(grads.iter().cloned());
    let roots: Vec<_> = roots.filter(|(output, grad)| output.requires_grad() && grad.is_some()).collect();
    gradients(&roots, &variables, Options { retain_graph: create_graph, create_graph })
}
