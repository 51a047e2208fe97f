use pelton_ir::{DType, Outputs, Result};
use pelton_kernels::optimizer::{Adam, Sgd, State};
use smallvec::SmallVec;

use crate::layout::Dims;
use crate::view::{Operand, Output, View};

pub(super) fn adam(decoupled_decay: bool, inputs: &[Operand<'_>]) -> Result<Outputs<View>> {
    let (states, [step, grad, settings]) = inputs.split_last_chunk().expect("the shape rule has counted the operands");
    let [lr, beta1, beta2, eps, weight_decay] = numbers(settings);
    let mut new_step = step.reuse().map_or_else(|| Output::row_major(DType::F32, Dims::new()), Ok)?;
    let step = step.data::<f32>()[0] + 1.0;
    let adam = Adam { lr, beta1, beta2, eps, weight_decay, decoupled_decay, step: step.into() };
    let mut outputs = update(states, grad, |states, grad| {
        let mut next = || states.next().expect("the shape rule has counted the operands");
        adam.update(next(), next(), next(), states.next(), grad);
    })?;
    new_step.data_mut()[0] = step;
    outputs.push(new_step.finish());
    Ok(outputs)
}

pub(super) fn sgd(nesterov: bool, inputs: &[Operand<'_>]) -> Result<Outputs<View>> {
    let (states, [grad, settings]) = inputs.split_last_chunk().expect("the shape rule has counted the operands");
    let [lr, momentum, dampening, weight_decay] = numbers(settings);
    update(states, grad, |states, grad| {
        let weight = states.next().expect("the shape rule has counted the operands");
        Sgd { lr, momentum, dampening, weight_decay, nesterov }.update(weight, states.next(), grad);
    })
}

fn numbers<const COUNT: usize>(settings: &View) -> [f64; COUNT] {
    std::array::from_fn(|at| settings.data()[at * settings.strides[0]])
}

/// Runs `kernel` with all in the memory order of the weight, which is the first state. A state that nobody else can see
/// is updated in place, once all else has been allocated.
fn update(
    states: &[Operand<'_>],
    grad: &View,
    kernel: impl FnOnce(&mut dyn Iterator<Item = State<'_>>, &[f32]),
) -> Result<Outputs<View>> {
    let order = states[0].memory_order();
    let grad = grad.dense_in(order.iter().copied())?;
    let mut states = states.iter().map(|state| state.old_and_new(&order)).collect::<Result<SmallVec<[_; 4]>>>()?;
    let mut borrowed = states.iter_mut().map(|(old, new)| match old {
        Some(old) => State::moving(old.data(), new.data_mut()),
        None => State::in_place(new.data_mut()),
    });
    kernel(&mut borrowed, grad.data());
    Ok(states.into_iter().map(|(_, new)| new.finish()).collect())
}
