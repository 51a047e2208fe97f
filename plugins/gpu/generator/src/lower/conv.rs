//! Convolutions as products. Once padded, an input's windows are a strided view of it, which is never written out.

use pelton_ir::{Convolution, Result, Scalar, Sliding};

use super::Planner;
use crate::{Layout, View};

/// An axis of a convolution: its length, and its stride in the input, the weight and the output.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    strides: [i64; 3],
}

/// The axes of a convolution, by their roles.
struct Geometry {
    batch: Axis,
    group: Axis,
    filter: Axis,
    channel: Axis,
    positions: Vec<Axis>,
    taps: Vec<Axis>,
}

impl Geometry {
    fn of(conv: &Convolution, [x, weight, y]: [&View; 3]) -> Self {
        let (filters, channels) = (weight.dims()[0] / conv.groups, weight.dims()[1]);
        let [xs, ws, ys] = [x, weight, y].map(|view| &view.layout.strides);
        let space = || (2..).zip(&conv.axes);
        let position = |(axis, sliding): (usize, &Sliding)| Axis {
            len: y.dims()[axis],
            strides: [xs[axis] * sliding.stride as i64, 0, ys[axis]],
        };
        let tap = |(axis, sliding): (usize, &Sliding)| Axis {
            len: weight.dims()[axis],
            strides: [xs[axis] * sliding.dilation as i64, ws[axis], 0],
        };
        let group = [xs[1] * channels as i64, ws[0] * filters as i64, ys[1] * filters as i64];
        Self {
            batch: Axis { len: x.dims()[0], strides: [xs[0], 0, ys[0]] },
            group: Axis { len: conv.groups, strides: group },
            filter: Axis { len: filters, strides: [0, ws[0], ys[1]] },
            channel: Axis { len: channels, strides: [xs[1], ws[1], 0] },
            positions: space().map(position).collect(),
            taps: space().map(tap).collect(),
        }
    }
}

const INPUT: usize = 0;
const WEIGHT: usize = 1;
const OUTPUT: usize = 2;

pub(super) fn margins(axes: &[Sliding]) -> Vec<[usize; 2]> {
    axes.iter().map(|axis| [axis.pad_before, axis.pad_after]).collect()
}

impl Planner {
    pub(super) fn conv(&mut self, conv: &Convolution, x: &View, weight: &View, y: &View) -> Result<()> {
        let views = [&self.pad(x, &margins(&conv.axes), Scalar::Int(0))?, weight, y];
        let Geometry { batch, group, filter, channel, positions, taps } = Geometry::of(conv, views);
        self.solve_for(OUTPUT, views, [&[batch, group, filter], &positions], [&[channel], &taps])
    }

    pub(super) fn conv_weight_grad(&mut self, conv: &Convolution, x: &View, y: &View, weight: &View) -> Result<()> {
        let views = [&self.pad(x, &margins(&conv.axes), Scalar::Int(0))?, weight, y];
        let Geometry { batch, group, filter, channel, positions, taps } = Geometry::of(conv, views);
        self.solve_for(WEIGHT, views, [&[group, filter, channel], &taps], [&[batch], &positions])
    }

    /// Positions of `x` that are a stride apart meet the same taps, so each such phase is a product of its own.
    pub(super) fn conv_transpose(&mut self, conv: &Convolution, y: &View, weight: &View, x: &View) -> Result<()> {
        let space = || (2..).zip(&conv.axes);
        let overhang = |(axis, sliding): (usize, &Sliding)| {
            let reach = (weight.dims()[axis] - 1) * sliding.dilation;
            let met = (x.dims()[axis] - 1 + sliding.pad_before) / sliding.stride + 1;
            [reach.saturating_sub(sliding.pad_before) / sliding.stride, met.saturating_sub(y.dims()[axis])]
        };
        let overhangs: Vec<_> = space().map(overhang).collect();
        let y = self.pad(y, &overhangs, Scalar::Int(0))?;
        let mut combinations = vec![Vec::new()];
        for ((axis, sliding), &[before, _]) in space().zip(&overhangs) {
            let phases = Phase::all(sliding, [x, weight, &y].map(|view| view.layout.axis(axis)), before);
            let extend = |earlier: &Vec<Phase>| phases.iter().map(|&next| [earlier, &[next][..]].concat()).collect();
            combinations = combinations.iter().flat_map::<Vec<_>, _>(extend).collect();
        }
        if combinations.len() < space().map(|(axis, sliding)| sliding.stride.min(x.dims()[axis])).product() {
            self.fill(x, Scalar::Int(0));
        }
        let Geometry { batch, group, filter, channel, .. } = Geometry::of(conv, [x, weight, &y]);
        for phases in combinations {
            let mut views = [x.clone(), weight.clone(), y.clone()];
            for (role, view) in views.iter_mut().enumerate() {
                view.layout.offset += phases.iter().map(|phase| phase.offsets[role]).sum::<i64>();
            }
            let (positions, taps): (Vec<_>, Vec<_>) = phases.iter().map(|phase| (phase.positions, phase.taps)).unzip();
            self.solve_for(INPUT, views.each_ref(), [&[batch, group, channel], &positions], [&[filter], &taps])?;
        }
        Ok(())
    }

    /// Computes one of input, weight and output from the other two.
    fn solve_for(&mut self, role: usize, views: [&View; 3], kept: [&[Axis]; 2], summed: [&[Axis]; 2]) -> Result<()> {
        let over = |role: usize, axes: &[Axis]| {
            let axes = axes.iter().map(|axis| (axis.len, axis.strides[role]));
            views[role].with(Layout::of_axes(views[role].layout.offset, axes))
        };
        let all = [kept.concat(), summed.concat()].concat();
        self.contract([1, 2].map(|next| over((role + next) % 3, &all)), &over(role, &kept.concat()))
    }
}

/// Along one axis of a transposed convolution: every `stride`th position of the input, and the taps that reach them.
#[derive(Clone, Copy)]
struct Phase {
    offsets: [i64; 3],
    positions: Axis,
    taps: Axis,
}

impl Phase {
    /// Takes that axis of the input, the weight and the output, which has been padded by `margin` at its start.
    fn all(sliding: &Sliding, [(len, x), (taps, weight), (_, y)]: [(usize, i64); 3], margin: usize) -> Vec<Self> {
        let (stride, dilation, pad) = (sliding.stride as i64, sliding.dilation as i64, sliding.pad_before as i64);
        let period = (1..taps).find(|&tap| tap as i64 * dilation % stride == 0).unwrap_or(taps);
        let phase = |first_tap: usize| {
            let shift = first_tap as i64 * dilation - pad;
            let (start, first_output) = (shift.rem_euclid(stride), margin as i64 - shift.div_euclid(stride));
            let back = period as i64 * dilation / stride;
            (start < len as i64).then(|| Self {
                offsets: [start * x, first_tap as i64 * weight, first_output * y],
                positions: Axis { len: (len - start as usize).div_ceil(sliding.stride), strides: [stride * x, 0, y] },
                taps: Axis {
                    len: (taps - first_tap).div_ceil(period),
                    strides: [0, period as i64 * weight, -back * y],
                },
            })
        };
        (0..period).filter_map(phase).collect()
    }
}
