//! An image of `(batch, channels, space...)` as columns of `(batch, channels * taps, positions)`, one for each window.

use pelton_ir::{Combine, Sliding};

use crate::linear::Slidings;
use crate::prelude::*;

pub(crate) const OPERATIONS: &[Operation] =
    &[operation!(columns_to_image(x, space, kernel, slidings)), operation!(image_to_columns(x, kernel, slidings))];

/// Along each spatial axis, the coordinate that each tap meets at each position: `(taps, positions)`, both flat.
pub fn tap_coordinates(kernel: &[usize], axes: &[Sliding], positions: &[Size]) -> Result<Vec<Tensor>> {
    let rank = kernel.len();
    let grid: Shape = kernel.iter().map(|&taps| Size::from(taps)).chain(positions.iter().cloned()).collect();
    let along = |(at, sliding): (usize, &Sliding)| {
        let taps = arange(kernel[at])?
            .mul(sliding.dilation as i64)?
            .sub(sliding.pad_before as i64)?
            .along_axis(at, 2 * rank)?;
        let starts = arange(&positions[at])?.mul(sliding.stride as i64)?.along_axis(rank + at, 2 * rank)?;
        taps.add(starts)?.broadcast_to(grid.clone())?.merge_axes(rank..2 * rank)?.merge_axes(0..rank)
    };
    axes.iter().enumerate().map(along).collect()
}

/// The row-major place in a channel that each tap meets at each position. All padding is at one place past the end.
fn tap_places(space: &[Size], kernel: &[usize], axes: &[Sliding]) -> Result<Tensor> {
    let positions = Sliding::positions(axes, space, &kernel.iter().copied().collect::<Shape>())?;
    let (mut places, mut is_outside) = (integer(0usize)?, integer(0usize)?.astype(DType::Bool)?);
    for (coordinates, len) in tap_coordinates(kernel, axes, &positions)?.iter().zip(space) {
        places = places.mul(len.clone())?.add(coordinates)?;
        is_outside = is_outside.or(coordinates.lt(0)?)?.or(coordinates.ge(len.clone())?)?;
    }
    places.unless(&is_outside, Shape::product(space))
}

/// Copies each window into its column.
pub fn image_to_columns(x: &Tensor, kernel: &[usize], slidings: Slidings) -> Result<Tensor> {
    x.check_rank_from(3, "the input")?;
    let pixels = x.merge_axes(2..x.rank())?.pad_axis(2, Size::ZERO, Size::ONE, 0.into())?;
    pixels.take(&tap_places(&x.shape()[2..], kernel, &slidings.0)?, 2)?.merge_axes(1..3)
}

/// Adds each column to its window, in an image that starts as zeros.
pub fn columns_to_image(x: &Tensor, space: &[Size], kernel: &[usize], slidings: Slidings) -> Result<Tensor> {
    let ([batch, depth, given], places) = (x.sizes("the input")?, tap_places(space, kernel, &slidings.0)?);
    let [taps, positions] = places.sizes("the places")?;
    let (channels, count) = (depth.floor_div(&taps), Shape::product(space));
    ensure!(
        trace::are_equal(&[&channels * &taps, positions.clone()], &[depth, given]),
        Value,
        "an image of {} needs columns of (batch, channels * {taps}, {positions}), not {}",
        Shape::from(space),
        x.shape()
    );
    let columns = x.reshape([batch, channels, taps * positions])?;
    zeros(x.dtype(), columns.shape().with(2, &count + 1))?
        .put_along_axis(&places.flat()?.along_axis(2, 3)?, columns.into(), 2, Combine::Add)?
        .part(2, Size::ZERO, count)?
        .split_axis(2, space)
}
