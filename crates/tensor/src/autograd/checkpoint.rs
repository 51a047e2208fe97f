use pelton_ir::{DType, Result, TensorType, ensure};

use super::node::Listener;
use super::{Options, Pull, gradients, lead_to_others, record_custom};
use crate::mode::{self, Mode};
use crate::watch::{self, Readings, Scope};
use crate::{Tensor, trace};

/// Runs `function`, keeps none of its intermediate values, and runs it again when its gradient is needed.
///
/// The function must reach its inputs through handles. The second run sees what the first one saw in them, the
/// weights and the random stream included, and changes none of them.
pub fn checkpoint(function: impl Fn() -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Result<Vec<Tensor>> {
    if !mode::is_grad_enabled() {
        return function();
    }
    let (outputs, mut readings) = watch::run(Scope::Record, Vec::new(), &function);
    let mut outputs = outputs?;
    for (_, value) in &mut readings {
        *value = value.unshared()?;
    }
    let inputs: Vec<_> =
        readings.iter().map(|(_, value)| value).filter(|value| value.requires_grad()).cloned().collect();
    let types: Vec<TensorType> = outputs.iter().map(|output| output.ty().clone()).collect();
    let constant: Vec<_> = outputs.iter().map(|output| !output.requires_grad()).collect();
    let (autocast, interior) = (mode::autocast(), lead_to_others(&Vec::from_iter(&outputs)));

    record_custom(&inputs.iter().collect::<Vec<_>>(), &mut outputs, move |pull: &Pull<'_>| {
        let mut readings = readings.clone();
        if trace::is_active() {
            // Otherwise the compiler would merge the second run with the first, and keep its values after all.
            let grads: Vec<_> = pull.grads.iter().flatten().collect();
            for (_, value) in readings.iter_mut().filter(|(_, value)| !value.data.is_outdated()) {
                *value = Tensor { edge: value.edge.clone(), ..value.detach().behind(&grads)? };
            }
        }
        recompute(&function, readings, autocast, &types, pull)
    });
    outputs.iter_mut().zip(constant).filter(|(_, is_constant)| *is_constant).for_each(|(output, _)| output.edge = None);
    outputs.iter().zip(interior).filter(|(_, is_interior)| *is_interior).for_each(|(output, _)| output.mark_interior());
    Ok(outputs)
}

/// Runs `function` again on its readings, and pulls the gradients back to each reading that requires a gradient.
pub(crate) fn recompute(
    function: &dyn Fn() -> Result<Vec<Tensor>>,
    mut readings: Readings,
    autocast: Option<DType>,
    types: &[TensorType],
    pull: &Pull<'_>,
) -> Result<Vec<Option<Tensor>>> {
    let mut variables = Vec::new();
    for (_, value) in readings.iter_mut().filter(|(_, value)| value.requires_grad()) {
        *value = value.variable()?;
        value.release_variable();
        variables.push(value.clone());
    }
    readings.iter().filter_map(|(slot, _)| slot.upgrade()).for_each(|slot| slot.follow_base());
    let create_graph = mode::is_grad_enabled();
    let outputs = watch::run(Scope::Replay, readings, || {
        let _mode = Mode { grad: true, autocast }.enter();
        function()
    });
    let outputs = outputs.0?;
    ensure!(
        outputs.len() == types.len() && outputs.iter().zip(types).all(|(output, ty)| output.ty().may_equal(ty)),
        Runtime,
        "the function gave {types:?} at first, but {outputs:?} when it was run again for its gradient"
    );
    let roots = outputs.iter().cloned().zip(pull.grads.iter().cloned());
    let roots: Vec<_> = roots.filter(|(output, grad)| output.requires_grad() && grad.is_some()).collect();
    let options = Options { retain_graph: create_graph, create_graph };
    let Some(totals) = pull.totals else { return gradients(&roots, &variables, options) };
    for (output, listener) in pull.node.listeners() {
        if let (Listener::Hook(hook), Some(edge)) = (listener, &outputs[output].edge) {
            edge.add_hook(hook);
        }
    }
    let count = variables.len();
    variables.extend(outputs.iter().filter(|output| output.requires_grad()).cloned());
    let mut grads = gradients(&roots, &variables, options)?;
    let mut found = grads.split_off(count).into_iter();
    totals.replace(outputs.iter().map(|output| output.requires_grad().then(|| found.next()?)?).collect());
    Ok(grads)
}
