//! Pooling, and its inverse.

use pelton_ir::{Combine, Pooling};

use super::prelude::*;
use super::sliding::{AutoPad, Geometry};

pub const OPERATORS: &[Operator] = &[
    op("AveragePool", 1..=1, average),
    op("GlobalAveragePool", 1..=1, |_| global(|x, space| x.mean(space, true))),
    op("GlobalLpPool", 1..=1, |a| {
        let p = a.count("p").unwrap_or(2);
        global(move |x, space| norm(x, p, |powers| powers.reduce(Reduction::Sum, space, true)))
    }),
    op("GlobalMaxPool", 1..=1, |_| global(|x, space| x.reduce(Reduction::Max, space, true))),
    op("LpPool", 1..=1, power_average),
    op("MaxPool", 1..=1, maximum).giving(2),
    op("MaxUnpool", 2..=3, unpool),
];

struct Windows {
    geometry: Geometry,
    kernel: Vec<usize>,
    rounds_up: bool,
}

impl Windows {
    fn read(a: &Attributes<'_>) -> Self {
        Self::new(a, Geometry::read(a))
    }

    fn new(a: &Attributes<'_>, geometry: Geometry) -> Self {
        a.require(geometry.kernel.is_some(), "the attribute \"kernel_shape\" is missing");
        let rounds_up = a.flag("ceil_mode") && geometry.auto_pad == AutoPad::Given;
        Self { kernel: geometry.kernel.clone().unwrap_or_default(), geometry, rounds_up }
    }

    fn fit(&self, x: &Tensor, filler: Option<Scalar>) -> Result<(Tensor, Pooling)> {
        let (x, axes) = self.geometry.fit(x, &self.kernel, filler)?;
        Ok((x, Pooling { axes: axes.into(), kernel: self.kernel.as_slice().into() }))
    }
}

fn global(pool: impl Fn(&Tensor, Axes) -> Result<Tensor> + Send + Sync + 'static) -> Lowering {
    one(move |c| c.tensor(0).and_then(|x| pool(&x, (2..x.rank()).collect())))
}

/// The p-norm, given how to sum.
pub fn norm(x: &Tensor, p: usize, sum: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let sums = sum(x.widened()?.abs()?.pow(p as f64)?)?;
    if p == 2 { super::reduction::root(&sums)? } else { sums.pow(1.0 / p as f64)? }.astype(x.dtype())
}

fn average(a: &Attributes<'_>) -> Lowering {
    let (windows, counts_padding) = (Windows::read(a), a.flag("count_include_pad"));
    one(move |c| {
        let (x, pooling) = windows.fit(&c.tensor(0)?, counts_padding.then(|| 0.into()))?;
        // Where a last window hangs over the padding, ONNX's reference counts that too, but the frameworks that models
        // come from do not. They have no dilations, so each is followed where it is the authority.
        let is_dilated = pooling.axes.iter().any(|axis| axis.dilation > 1);
        let taps = pooling.kernel.iter().copied().collect::<Shape>().element_count().constant();
        x.avg_pool(&pooling, windows.rounds_up, counts_padding, taps.filter(|_| counts_padding && is_dilated))
    })
}

fn power_average(a: &Attributes<'_>) -> Lowering {
    let (windows, p) = (Windows::read(a), a.count("p").unwrap_or(2));
    one(move |c| {
        let (x, pooling) = windows.fit(&c.tensor(0)?, Some(0.into()))?;
        norm(&x, p, |powers| powers.avg_pool(&pooling, windows.rounds_up, true, Some(1)))
    })
}

fn maximum(a: &Attributes<'_>) -> Lowering {
    let (windows, is_column_major) = (Windows::read(a), a.flag("storage_order"));
    several(move |c| {
        let (x, wants_places) = (c.tensor(0)?, c.context.wants(1));
        let (x, pooling) =
            windows.fit(&x, (x.dtype().is_float() && !wants_places).then(|| f64::NEG_INFINITY.into()))?;
        let [maxima, mut places] = x.max_pool(&pooling, windows.rounds_up)?;
        if !wants_places {
            return Ok(vec![maxima]);
        }
        let (planes, space) = x.shape().split_at(2);
        if is_column_major {
            let reversed: Shape = space.iter().rev().collect();
            let numbers = arange(Shape::product(space))?
                .reshape(reversed)?
                .permute(&(0..space.len()).rev().collect::<Vec<_>>())?;
            places = numbers.flat()?.take(&places, 0)?;
        }
        let planes = arange(Shape::product(planes))?.reshape(x.shape().reduced((2..x.rank()).collect(), true))?;
        Ok(vec![maxima, places.add(planes.mul(Shape::product(space))?)?])
    })
}

fn unpool(a: &Attributes<'_>) -> Lowering {
    let windows = Windows::new(a, Geometry::read_any_rank(a));
    one(move |c| {
        let x = c.tensor(0)?;
        let (_, Pooling { axes, kernel }) = windows.fit(&x, None)?;
        let spread = x.shape()[2..].iter().zip(axes.iter().zip(kernel)).map(|(len, (axis, taps))| {
            (len - 1) * axis.stride as i64 + taps as i64 - (axis.pad_before + axis.pad_after) as i64
        });
        let shape: Shape = c
            .maybe(2, Call::sizes)?
            .unwrap_or_else(|| x.shape()[..2].iter().cloned().chain(spread).collect())
            .into_iter()
            .collect();
        let places = c.tensor(1)?.reshape([x.shape().element_count()])?.check_indices(shape.element_count(), false)?;
        zeros(x.dtype(), [shape.element_count()])?
            .put_along_axis(&places, x.flat()?.into(), 0, Combine::Replace)?
            .reshape(shape)
    })
}
