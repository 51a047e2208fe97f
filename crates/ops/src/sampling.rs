//! Sampling, which reads an image at points between its pixels.

use pelton_ir::BinaryOp;

use crate::activation::hardtanh;
use crate::prelude::*;
use crate::resize::Mode;

pub(crate) const OPERATIONS: &[Operation] = &[
    operation!(affine_grid(theta, sizes, aligns_corners)),
    operation!(grid_sample_as_torch(x, grid, mode, padding, about_middles)),
];

/// What lies outside an axis.
#[derive(Clone, Copy, PartialEq)]
pub enum Padding {
    Zeros,
    Border,
    /// The axis is mirrored about the middles of its end pixels, or else about their outer edges.
    Reflection {
        about_middles: bool,
    },
}

/// The pixels along one axis that make up each of some points, each with its weight.
pub struct Taps(pub Vec<(Tensor, Tensor)>);

/// Keys' cubic convolution kernel.
pub fn cubic(distance: &Tensor, a: f64) -> Result<Tensor> {
    let x = distance.abs()?;
    let near = x.mul(a + 2.0)?.sub(a + 3.0)?.mul(x.mul(&x)?)?.add(1)?;
    let far = x.sub(5)?.mul(&x)?.add(8)?.mul(&x)?.sub(4)?.mul(a)?;
    x.le(1)?.choose(near, far.unless(&x.ge(2)?, 0)?)
}

impl Padding {
    /// Brings coordinates into the axis, except where zeros lie outside.
    fn bring_in(self, at: &Tensor, len: &Size) -> Result<Tensor> {
        // As in PyTorch, a coordinate right on an end of the axis gets no gradient.
        let to_border = |at: &Tensor| hardtanh(at, 0.into(), (len - 1).into());
        let Self::Reflection { about_middles } = self else {
            return if self == Self::Border { to_border(at) } else { Ok(at.clone()) };
        };
        let (start, span) = if about_middles { (0.0, (len - 1).maximum(&Size::ONE)) } else { (-0.5, len.clone()) };
        let phase = at.sub(start)?.rem(&span * 2)?;
        to_border(&phase.unless(&phase.gt(span.clone())?, phase.subtracted_from(span * 2)?)?.add(start)?)
    }
}

impl Taps {
    fn new(taps: impl IntoIterator<Item = Result<(Tensor, Tensor)>>, len: &Size, padding: Padding) -> Result<Self> {
        let place = |(at, weight): (Tensor, Tensor)| {
            let at = padding.bring_in(&at.detach(), len)?;
            let is_inside = at.ge(0)?.and(at.le(len - 1)?)?;
            Ok((is_inside.choose(at, 0)?.astype(DType::I64)?, is_inside.choose(weight, 0)?))
        };
        taps.into_iter().map(|tap| place(tap?)).collect::<Result<_>>().map(Self)
    }

    fn nearest(at: &Tensor, len: &Size, padding: Padding) -> Result<Self> {
        Self::new([Ok((at.round()?, at.number(1)?))], len, padding)
    }

    pub fn linear(at: &Tensor, len: &Size, padding: Padding) -> Result<Self> {
        let at = padding.bring_in(at, len)?;
        let (first, past) = (at.floor()?, at.sub(at.detach().floor()?)?);
        Self::new([Ok((first.clone(), past.subtracted_from(1)?)), Ok((first.add(1)?, past))], len, padding)
    }

    fn cubic(at: &Tensor, len: &Size, padding: Padding) -> Result<Self> {
        let first = at.detach().floor()?;
        Self::new(
            (-1..=2).map(|step| first.add(step).and_then(|tap| Ok((tap.clone(), cubic(&at.sub(tap)?, -0.75)?)))),
            len,
            padding,
        )
    }
}

/// Gives `(batch, channels, points)` from an image of `(batch, channels, space...)` and, for each spatial axis, taps of
/// `(batch, points)`. The weighted pixels of a point are joined by `combine`.
pub fn sample(x: &Tensor, axes: &[Taps], combine: BinaryOp) -> Result<Tensor> {
    ensure!((1..=4).contains(&axes.len()), Unsupported, "sampling along {} axes is not supported", axes.len());
    let mut corners = vec![(integer(0usize)?, x.number(1)?)];
    for (taps, len) in axes.iter().zip(&x.shape()[2..]) {
        let pairs = corners.iter().flat_map(|corner| taps.0.iter().map(move |tap| (corner, tap)));
        corners = pairs
            .map(|(corner, tap)| Ok((corner.0.mul(len.clone())?.add(&tap.0)?, corner.1.mul(&tap.1)?)))
            .collect::<Result<_>>()?;
    }
    let pixels = x.merge_axes(2..x.rank())?;
    let term = |(places, weights): &(Tensor, Tensor)| {
        pixels.take_along_axis(&places.unsqueeze(1)?, 2)?.mul(weights.unsqueeze(1)?)
    };
    corners[1..].iter().try_fold(term(&corners[0])?, |total, corner| total.binary(combine, term(corner)?))
}

/// Reads the image at the points of a grid, whose coordinates run from -1 to 1 and start with the last axis.
///
/// With `about_middles`, -1 and 1 are the middles of the end pixels, and otherwise their outer edges.
pub fn grid_sample(x: &Tensor, grid: &Tensor, mode: Mode, padding: Padding, about_middles: bool) -> Result<Tensor> {
    x.check_rank_from(3, "the input")?;
    let (rank, space) = (x.rank(), &x.shape()[2..]);
    ensure!(grid.rank() == rank, Value, "the grid {} does not suit the input {}", grid.shape(), x.shape());
    let points = grid.reshape([&x.shape()[0], &Shape::product(&grid.shape()[1..rank - 1]), &space.len().into()])?;
    let along = |(axis, len): (usize, &Size)| {
        let at = points.at(2, space.len() - 1 - axis)?.add(1)?;
        let at = if about_middles { at.div(2)?.mul(len - 1)? } else { at.mul(len.clone())?.sub(1)?.div(2)? };
        match mode {
            Mode::Nearest => Taps::nearest(&at, len, padding),
            Mode::Linear => Taps::linear(&at, len, padding),
            Mode::Cubic => Taps::cubic(&at, len, padding),
        }
    };
    let axes = space.iter().enumerate().map(along).collect::<Result<Vec<_>>>()?;
    sample(&x.as_real()?, &axes, BinaryOp::Add)?.split_axis(2, &grid.shape()[1..rank - 1])?.astype(x.dtype())
}

/// [`grid_sample`] with PyTorch's names for the mode and the padding, which the front end has checked.
pub fn grid_sample_as_torch(
    x: &Tensor,
    grid: &Tensor,
    mode: &str,
    padding: &str,
    about_middles: bool,
) -> Result<Tensor> {
    let mode = match mode {
        "nearest" => Mode::Nearest,
        "bicubic" => Mode::Cubic,
        _ => Mode::Linear,
    };
    let padding = match padding {
        "border" => Padding::Border,
        "reflection" => Padding::Reflection { about_middles },
        _ => Padding::Zeros,
    };
    x.rounded_once(|x| grid_sample(x, &grid.widened()?, mode, padding, about_middles))
}

/// The grid with which [`grid_sample`] applies the affine maps `theta`, for a result of these `sizes`.
pub fn affine_grid(theta: &Tensor, sizes: &[Size], aligns_corners: bool) -> Result<Tensor> {
    ensure!(matches!(sizes.len(), 4 | 5), Value, "the size must have 4 or 5 elements, not {}", sizes.len());
    let (space, rank) = (Shape::from(&sizes[2..]), sizes.len() - 2);
    let matrices = theta.reshape([&sizes[0], &rank.into(), &(rank + 1).into()])?;
    let along = |(axis, len): (usize, &Size)| {
        let doubled = arange(len)?.mul(2)?.sub(len - 1)?.astype(matrices.dtype())?;
        doubled.div(if aligns_corners { (len - 1).maximum(&Size::ONE) } else { len.clone() })?.along_axis(axis, rank)
    };
    let columns = space.iter().enumerate().rev().map(along).chain([matrices.number(1)]);
    let points =
        stack(&columns.map(|column| column?.broadcast_to(space.clone())?.flat()).collect::<Result<Vec<_>>>()?, 1)?;
    points.matmul(&matrices.transposed()?)?.split_axis(1, &space)
}
