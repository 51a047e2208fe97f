//! Softmax and log-softmax over dense rows. A row that is all minus infinity gives NaN.

use pelton_runtime::pool;

use crate::math::lanes::{EXP_UNDERFLOW, exp, exp_above};
use crate::rows::{greatest, rows_per_task, sum_lanes};
use pelton_simd::{Vector, dispatch, for_lanes};

pub fn forward(x: &[f32], width: usize, log: bool, y: &mut [f32]) {
    assert!(x.len() == y.len() && x.len().is_multiple_of(width));
    pool::for_each_chunk(y, rows_per_task(width) * width, |first, y| {
        dispatch!(|V| for (x, y) in x[first..].chunks_exact(width).zip(y.chunks_exact_mut(width)) {
            if log { log_softmax::<V>(x, y) } else { softmax::<V>(x, y) }
        });
    });
}

/// The gradient of the input, from the output `y` and its gradient.
pub fn backward(grad: &[f32], y: &[f32], width: usize, log: bool, x_grad: &mut [f32]) {
    assert!(grad.len() == y.len() && x_grad.len() == y.len() && y.len().is_multiple_of(width));
    pool::for_each_chunk(x_grad, rows_per_task(width) * width, |first, x_grad| {
        let inputs = grad[first..].chunks_exact(width).zip(y[first..].chunks_exact(width));
        dispatch!(|V| for ((grad, y), x_grad) in inputs.zip(x_grad.chunks_exact_mut(width)) {
            if log { log_softmax_grad::<V>(grad, y, x_grad) } else { softmax_grad::<V>(grad, y, x_grad) }
        });
    });
}

#[inline(always)]
fn softmax<V: Vector>(x: &[f32], y: &mut [f32]) {
    let top = V::splat(greatest::<V>(x));
    let [total] = sum_lanes!(V, x.len(), |at| {
        let power = exp_above(at.load(x) - top, EXP_UNDERFLOW);
        at.store(y, power);
        [power]
    });
    let share = V::splat(1.0 / total as f32);
    for_lanes!(V, 0..x.len(), |at| at.store(y, at.load(y) * share));
}

#[inline(always)]
fn log_softmax<V: Vector>(x: &[f32], y: &mut [f32]) {
    let (top, one) = (V::splat(greatest::<V>(x)), V::splat(1.0));
    // The greatest elements are counted apart, or their ones would swallow the small powers of a confident row.
    let [rest, ties] = sum_lanes!(V, x.len(), |at| {
        let shifted = at.load(x) - top;
        let tie = V::select(shifted.eq(V::zero()), one, V::zero());
        [exp_above(shifted, EXP_UNDERFLOW) - tie, tie]
    });
    let log_total = V::splat((rest + (ties - 1.0)).ln_1p() as f32);
    for_lanes!(V, 0..x.len(), |at| at.store(y, at.load(x) - top - log_total));
}

#[inline(always)]
fn softmax_grad<V: Vector>(grad: &[f32], y: &[f32], x_grad: &mut [f32]) {
    let [expected] = sum_lanes!(V, y.len(), |at| [at.load(grad) * at.load(y)]);
    let expected = V::splat(expected as f32);
    for_lanes!(V, 0..y.len(), |at| at.store(x_grad, at.load(y) * (at.load(grad) - expected)));
}

#[inline(always)]
fn log_softmax_grad<V: Vector>(grad: &[f32], y: &[f32], x_grad: &mut [f32]) {
    let [total] = sum_lanes!(V, y.len(), |at| [at.load(grad)]);
    let minus_total = V::splat(-total as f32);
    for_lanes!(V, 0..y.len(), |at| at.store(x_grad, exp(at.load(y)).mul_add(minus_total, at.load(grad))));
}
