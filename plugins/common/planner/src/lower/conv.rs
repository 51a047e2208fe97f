//! Convolutions as products. Once padded, an input's windows are a strided view of it, which is never written out.

use pelton_ir::{Convolution, Result, Scalar, Sliding};

use super::Planner;
use super::product::accumulator;
use crate::expr::Expr;
use crate::kernel::Map;
use crate::{Layout, View};

/// An axis of a convolution: its length, and how it moves through the input, the weight and the output.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    moves: [Move; 3],
}

/// Along an axis of a tensor, from a start and by a step.
#[derive(Clone, Copy)]
struct Move(usize, i64, i64);

const STILL: Move = Move(0, 0, 0);

fn along(axis: usize, step: usize) -> Move {
    Move(axis, 0, step as i64)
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
    /// Takes the dims of the weight and of the output.
    fn of(conv: &Convolution, weight: &[usize], y: &[usize]) -> Self {
        let (filters, channels) = (weight[0] / conv.groups, weight[1]);
        let space = || (2..).zip(&conv.axes);
        let position = |(axis, it): (usize, &Sliding)| Axis {
            len: y[axis],
            moves: [along(axis, it.stride), STILL, along(axis, 1)],
        };
        let tap = |(axis, it): (usize, &Sliding)| Axis {
            len: weight[axis],
            moves: [along(axis, it.dilation), along(axis, 1), STILL],
        };
        Self {
            batch: Axis { len: y[0], moves: [along(0, 1), STILL, along(0, 1)] },
            group: Axis { len: conv.groups, moves: [along(1, channels), along(0, filters), along(1, filters)] },
            filter: Axis { len: filters, moves: [STILL, along(0, 1), along(1, 1)] },
            channel: Axis { len: channels, moves: [along(1, 1), along(1, 1), STILL] },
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

impl Planner<'_> {
    pub(super) fn conv(&mut self, conv: &Convolution, x: &View, weight: &View, y: &Map) -> Result<()> {
        let x = self.pad(x, &margins(&conv.axes), Scalar::Int(0))?;
        let Geometry { batch, group, filter, channel, positions, taps } = Geometry::of(conv, weight.dims(), &y.dims);
        self.solve(
            [(INPUT, &x), (WEIGHT, weight)],
            (OUTPUT, y),
            [&[batch, group, filter], &positions],
            [&[channel], &taps],
        )
    }

    pub(super) fn conv_weight_grad(&mut self, conv: &Convolution, x: &View, y: &View, weight: &Map) -> Result<()> {
        let x = self.pad(x, &margins(&conv.axes), Scalar::Int(0))?;
        let Geometry { batch, group, filter, channel, positions, taps } = Geometry::of(conv, &weight.dims, y.dims());
        self.solve(
            [(INPUT, &x), (OUTPUT, y)],
            (WEIGHT, weight),
            [&[group, filter, channel], &taps],
            [&[batch], &positions],
        )
    }

    /// Positions of `x` that are a stride apart meet the same taps, so each such phase is a product of its own.
    pub(super) fn conv_transpose(&mut self, conv: &Convolution, y: &View, weight: &View, x: &Map) -> Result<()> {
        let space = || (2..).zip(&conv.axes);
        let unmet = x.given(&[Expr::number(0, accumulator(y.dtype))]);
        if y.is_empty() || weight.is_empty() {
            self.map(unmet);
            return Ok(());
        }
        let overhang = |(axis, sliding): (usize, &Sliding)| {
            let reach = (weight.dims()[axis] - 1) * sliding.dilation;
            let met = (x.dims[axis] - 1 + sliding.pad_before) / sliding.stride + 1;
            [reach.saturating_sub(sliding.pad_before) / sliding.stride, met.saturating_sub(y.dims()[axis])]
        };
        let overhangs: Vec<_> = space().map(overhang).collect();
        let y = self.pad(y, &overhangs, Scalar::Int(0))?;
        let mut combinations = vec![Vec::new()];
        for ((axis, sliding), &[before, _]) in space().zip(&overhangs) {
            let phases = phases(sliding, axis, x.dims[axis], weight.dims()[axis], before);
            let extend = |earlier: &Vec<_>| phases.iter().map(|&next| [earlier, &[next][..]].concat()).collect();
            combinations = combinations.iter().flat_map::<Vec<_>, _>(extend).collect();
        }
        if combinations.len() < space().map(|(axis, sliding)| sliding.stride.min(x.dims[axis])).product() {
            self.map(unmet);
        }
        let Geometry { batch, group, filter, channel, .. } = Geometry::of(conv, weight.dims(), y.dims());
        for phases in combinations {
            let (positions, taps): (Vec<_>, Vec<_>) = phases.into_iter().unzip();
            self.solve(
                [(WEIGHT, weight), (OUTPUT, &y)],
                (INPUT, x),
                [&[batch, group, channel], &positions],
                [&[filter], &taps],
            )?;
        }
        Ok(())
    }

    /// Computes one of input, weight and output from the other two.
    fn solve(
        &mut self,
        given: [(usize, &View); 2],
        (sought, epilogue): (usize, &Map),
        kept: [&[Axis]; 2],
        summed: [&[Axis]; 2],
    ) -> Result<()> {
        let over = |role: usize, layout: &Layout, axes: &[Axis]| {
            let moves = axes.iter().map(|axis| (axis.len, axis.moves[role]));
            let start: i64 = moves.clone().map(|(_, Move(axis, start, _))| start * layout.strides[axis]).sum();
            Layout::of_axes(
                layout.offset + start,
                moves.map(|(len, Move(axis, _, by))| (len, by * layout.strides[axis])),
            )
        };
        let (kept, all) = (kept.concat(), [kept.concat(), summed.concat()].concat());
        let operands =
            given.map(|(role, x)| Expr::load(&x.with(over(role, &x.layout, &all))).cast(accumulator(x.dtype)));
        let dims: Vec<_> = all.iter().map(|axis| axis.len).collect();
        self.contract(&dims, operands, epilogue.arranged(|layout| over(sought, layout, &kept)))
    }
}

/// Along one axis of a transposed convolution: every `stride`th position of the input, and the taps that reach them.
/// The output has been padded by `margin` at its start.
fn phases(sliding: &Sliding, axis: usize, len: usize, taps: usize, margin: usize) -> Vec<(Axis, Axis)> {
    let (stride, dilation, pad) = (sliding.stride as i64, sliding.dilation as i64, sliding.pad_before as i64);
    let period = (1..taps).find(|&tap| tap as i64 * dilation % stride == 0).unwrap_or(taps);
    let phase = |first_tap: usize| {
        let shift = first_tap as i64 * dilation - pad;
        let (start, first_output) = (shift.rem_euclid(stride), margin as i64 - shift.div_euclid(stride));
        let positions = [Move(axis, start, stride), STILL, Move(axis, first_output, 1)];
        let back = period as i64 * dilation / stride;
        let reaching = [STILL, Move(axis, first_tap as i64, period as i64), Move(axis, 0, -back)];
        (start < len as i64).then(|| {
            let positions = Axis { len: (len - start as usize).div_ceil(sliding.stride), moves: positions };
            (positions, Axis { len: (taps - first_tap).div_ceil(period), moves: reaching })
        })
    };
    (0..period).filter_map(phase).collect()
}
