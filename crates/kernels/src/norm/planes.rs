//! Batch normalization of long planes. A task does both passes over a channel, the second from its cache.

use std::ops::Range;

use pelton_runtime::DisjointSlice;

use super::batch::{gradient_terms, input_grad, normalize};
use super::{BatchNorm, Gradients, Moments};
use crate::rows::{for_each_block, rows_per_task, sum_lanes};
use pelton_gemm::spans;
use pelton_simd::{dispatch, for_lanes};

/// The elements that stay in L1 between the two passes of `Moments::of`.
const PIECE: usize = 4096;

fn planes(norm: BatchNorm, channel: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let plane = norm.plane;
    (channel * plane..norm.x.len()).step_by(norm.weight.len() * plane).map(move |first| first..first + plane)
}

/// Calls `work` once for each channel, and stores the two numbers that it returns.
fn for_each_channel(norm: BatchNorm, outputs: [&mut [f32]; 2], work: impl Fn(usize) -> (f32, f32) + Sync) {
    let channels = norm.weight.len();
    let block = rows_per_task(norm.x.len() / channels);
    for_each_block(channels, block, outputs.map(|output| (output, block)), |channels, [first, second]| {
        channels.enumerate().for_each(|(place, channel)| (first[place], second[place]) = work(channel));
    });
}

pub fn forward(norm: BatchNorm, bias: Option<&[f32]>, y: &mut [f32], mean: &mut [f32], variance: &mut [f32]) {
    let y = DisjointSlice::new(y);
    for_each_channel(norm, [mean, variance], |channel| {
        dispatch!(|V| {
            let mut moments = Moments::default();
            for plane in planes(norm, channel) {
                for piece in spans(plane, PIECE) {
                    moments.merge(Moments::of::<V>(&norm.x[piece]));
                }
            }
            let (mean, variance, [center, scale, shift]) = norm.settle_forward(channel, moments, bias);
            let coefficients = [V::splat(center), V::splat(scale), V::splat(shift)];
            for plane in planes(norm, channel) {
                // SAFETY: a plane belongs to one channel, which is visited once.
                let (x, y) = (&norm.x[plane.clone()], unsafe { y.slice(plane) });
                for_lanes!(V, 0..x.len(), |at| at.store(y, normalize(at.load(x), coefficients)));
            }
            (mean, variance)
        })
    });
}

pub fn backward(norm: BatchNorm, grad: Option<&[f32]>, mean: &[f32], variance: &[f32], out: Gradients) {
    let x_grad = DisjointSlice::new(out.x);
    for_each_channel(norm, [out.weight, out.bias], |channel| {
        dispatch!(|V| {
            let (center, mut totals) = (V::splat(mean[channel]), [0.0; 3]);
            for plane in planes(norm, channel) {
                // SAFETY: a plane belongs to one channel, which is visited once.
                let in_place = || unsafe { &*x_grad.slice(plane.clone()) };
                let (x, grad) = (&norm.x[plane.clone()], grad.map_or_else(in_place, |grad| &grad[plane.clone()]));
                let sums = sum_lanes!(V, x.len(), |at| gradient_terms(at.load(grad), at.load(x), center));
                totals = [0, 1, 2].map(|term| totals[term] + sums[term]);
            }
            let (weight_grad, bias_grad, [_, scale, slope, level]) =
                norm.settle_backward(channel, mean[channel], variance[channel], totals);
            let coefficients = [center, V::splat(scale), V::splat(slope), V::splat(level)];
            for plane in planes(norm, channel) {
                let (x, grad) = (&norm.x[plane.clone()], grad.map(|grad| &grad[plane.clone()]));
                // SAFETY: as above.
                let x_grad = unsafe { x_grad.slice(plane) };
                for_lanes!(V, 0..x.len(), |at| {
                    at.store(x_grad, input_grad(at.load(grad.unwrap_or(x_grad)), at.load(x), coefficients));
                });
            }
            (weight_grad, bias_grad)
        })
    });
}
