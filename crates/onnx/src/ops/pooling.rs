//! The operators that pool, and MaxUnpool.

use pelton_ops::linear::Slidings;
use pelton_ops::pooling::{avg_pool, global_max_pool, lp_pool, max_pool, max_unpool};
use pelton_ops::reduction::vector_norm;
use pelton_tensor::trace::Relation;

use super::moving::FIRST;
use super::prelude::*;
use super::sliding::Geometry;
use super::straight_through::carrying;

pub const OPERATORS: &[Operator] = &[
    op("AveragePool", 1..=1, average),
    op("GlobalAveragePool", 1..=1, |_| global(|x, space| x.mean(space, true))),
    op("GlobalLpPool", 1..=1, |a| {
        let p = a.count("p").unwrap_or(2);
        global(move |x, space| vector_norm(x, space, true, p as f64))
    }),
    op("GlobalMaxPool", 1..=1, |_| global(|x, _| global_max_pool(x))),
    op("LpPool", 1..=1, power_average),
    op("MaxPool", 1..=1, |a| carrying(FIRST, maximum(a))).giving(2),
    op("MaxUnpool", 2..=3, unpool),
];

struct Windows {
    geometry: Geometry,
    kernel: Vec<usize>,
    rounds_up: bool,
    /// Whether what a window that is longer than the padded input hangs over counts as padding.
    pads_overhang: bool,
}

impl Windows {
    fn new(a: &Attributes<'_>, geometry: Geometry) -> Self {
        a.require(geometry.kernel.is_some(), "the attribute \"kernel_shape\" is missing");
        let rounds_up = a.flag("ceil_mode") && !geometry.auto_pad.is_same();
        let kernel = geometry.kernel.clone().unwrap_or_default();
        Self { geometry, kernel, rounds_up, pads_overhang: a.opset < 19 && !rounds_up }
    }

    /// What `pool` gives for the input and its windows.
    ///
    /// The count of windows is rounded toward zero, as in ONNX Runtime and ONNX's shape inference. So an input that
    /// falls short of the kernel by less than a stride has one window, and by less than two strides none.
    fn pool<const N: usize>(
        &self,
        x: &Tensor,
        filler: Option<Scalar>,
        pool: impl FnOnce(&Tensor, &[usize], Slidings) -> Result<[Tensor; N]>,
    ) -> Result<Vec<Tensor>> {
        let (x, mut axes) = self.geometry.fit(x, &self.kernel, filler)?;
        let (mut kernel, mut emptied) = (self.kernel.clone(), Vec::new());
        for (axis, (sliding, taps)) in (2..).zip(axes.iter_mut().zip(&mut kernel)) {
            let padded = &x.shape()[axis] + Size::from(sliding.pad_before + sliding.pad_after);
            let (room, stride) = (&padded - sliding.reach(&(*taps).into()), sliding.stride as i64);
            let allowed = if self.rounds_up { stride - 1 } else { 0 };
            if self.geometry.auto_pad.is_same()
                || trace::decide(&(&room + allowed), Relation::NotNegative) != Some(false)
            {
                continue;
            }
            let (padded, overhang) = (trace::specialize(&padded)? as usize, -trace::specialize(&room)?);
            if padded == 0 || overhang >= 2 * stride {
                continue;
            }
            emptied.extend((overhang >= stride).then_some(axis));
            if self.pads_overhang {
                sliding.pad_after += overhang as usize;
            } else {
                (*taps, sliding.stride) = (padded.div_ceil(sliding.dilation), sliding.stride.max(sliding.dilation));
            }
        }
        let without_windows = |y| emptied.iter().try_fold(y, |y: Tensor, &axis| y.part(axis, Size::ZERO, Size::ZERO));
        pool(&x, &kernel, Slidings(axes.into()))?.into_iter().map(without_windows).collect()
    }
}

fn global(pool: impl Fn(&Tensor, Axes) -> Result<Tensor> + Send + Sync + 'static) -> Lowering {
    one(move |c| c.tensor(0).and_then(|x| pool(&x, (2..x.rank()).collect())))
}

fn average(a: &Attributes<'_>) -> Lowering {
    let (windows, counts_padding) = (Windows::new(a, Geometry::read(a)), a.flag("count_include_pad"));
    several(move |c| {
        windows.pool(&c.tensor(0)?, counts_padding.then(|| 0.into()), |x, kernel, axes| {
            // Where a last window hangs over the padding, ONNX's reference counts that too, but the frameworks that
            // models come from do not. They have no dilations, so each is followed where it is the authority.
            let is_dilated = axes.0.iter().any(|axis| axis.dilation > 1);
            let taps = kernel.iter().copied().collect::<Shape>().element_count().constant();
            let divisor = taps.filter(|_| counts_padding && is_dilated);
            Ok([avg_pool(x, kernel, axes, windows.rounds_up, counts_padding, divisor)?])
        })
    })
}

fn power_average(a: &Attributes<'_>) -> Lowering {
    let (windows, p) = (Windows::new(a, Geometry::read(a)), a.count("p").unwrap_or(2));
    several(move |c| {
        windows.pool(&c.tensor(0)?, Some(0.into()), |x, kernel, axes| {
            Ok([lp_pool(x, kernel, axes, windows.rounds_up, p as f64)?])
        })
    })
}

fn maximum(a: &Attributes<'_>) -> Lowering {
    let (windows, is_column_major) = (Windows::new(a, Geometry::read(a)), a.flag("storage_order"));
    several(move |c| {
        let (x, wants_places) = (c.tensor(0)?, c.context.wants(1));
        let filler = (x.dtype().is_float() && !wants_places).then(|| f64::NEG_INFINITY.into());
        let pooled = windows.pool(&x, filler, |x, kernel, axes| max_pool(x, kernel, axes, windows.rounds_up))?;
        let (maxima, mut places) = (pooled[0].clone(), pooled[1].clone());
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
        let (_, axes) = windows.geometry.fit(&x, &windows.kernel, None)?;
        let spread = x.shape()[2..].iter().zip(axes.iter().zip(&windows.kernel)).map(|(len, (axis, &taps))| {
            (len - 1) * axis.stride as i64 + taps as i64 - (axis.pad_before + axis.pad_after) as i64
        });
        let sizes = c.maybe(2, Call::sizes)?.unwrap_or_else(|| x.shape()[..2].iter().cloned().chain(spread).collect());
        max_unpool(&x, &c.tensor(1)?, &sizes)
    })
}
