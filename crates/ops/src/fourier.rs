//! Fourier transforms, windows and mel filters. Complex numbers lie along a last axis: the real and the imaginary part.

use std::f64::consts::{LN_10, TAU};

use crate::prelude::*;

/// Up to this length, one matrix product is the fastest transform.
const LONGEST_DIRECT: i64 = 512;

#[derive(Clone)]
struct Complex {
    real: Tensor,
    /// `None` stands for zeros.
    imaginary: Option<Tensor>,
}

impl Complex {
    /// A last axis of one element holds real numbers.
    fn of(x: &Tensor) -> Result<Self> {
        let parts = trace::specialize(&x.shape()[x.rank() - 1])?;
        ensure!(
            matches!(parts, 1 | 2),
            Value,
            "the last axis of shape {} must hold 1 or 2 parts of a number",
            x.shape()
        );
        let part = |at: usize| x.at(x.rank() - 1, at);
        Ok(Self { real: part(0)?, imaginary: (parts == 2).then(|| part(1)).transpose()? })
    }

    fn stacked(&self) -> Result<Tensor> {
        let imaginary =
            self.imaginary.clone().map_or_else(|| zeros(self.real.dtype(), self.real.shape().clone()), Ok)?;
        stack(&[self.real.clone(), imaginary], self.real.rank())
    }

    /// `exp(-2 pi i turns / whole)`
    fn turned(turns: &Tensor, whole: i64, dtype: DType) -> Result<Self> {
        let angles = turns.rem(whole)?.astype(DType::F64)?.mul(-TAU / whole as f64)?;
        Ok(Self { real: angles.cos()?.astype(dtype)?, imaginary: Some(angles.sin()?.astype(dtype)?) })
    }

    fn map(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { real: change(&self.real)?, imaginary: self.imaginary.as_ref().map(change).transpose()? })
    }

    fn conjugate(&self) -> Result<Self> {
        Ok(Self { real: self.real.clone(), imaginary: self.imaginary.as_ref().map(Tensor::neg).transpose()? })
    }

    /// The complex form of `product`, which is linear in each factor.
    fn times(&self, other: &Self, product: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Self> {
        let by_real = other.map(|part| product(&self.real, part))?;
        let Some(imaginary) = &self.imaginary else { return Ok(by_real) };
        let by_imaginary = other.map(|part| product(imaginary, part))?;
        let real = by_imaginary.imaginary.map_or(Ok(by_real.real.clone()), |square| by_real.real.sub(square))?;
        Ok(Self {
            real,
            imaginary: Some(
                by_real.imaginary.map_or(Ok(by_imaginary.real.clone()), |cross| cross.add(by_imaginary.real))?,
            ),
        })
    }

    /// Cuts or pads the last axis.
    fn resized(&self, len: i64) -> Result<Self> {
        self.map(|x| x.pad_axis(x.rank() - 1, Size::ZERO, Size::from(len) - &x.shape()[x.rank() - 1], 0.into()))
    }

    /// The first `wanted` terms of the transform along the last axis, of `len` elements.
    fn transform(&self, len: i64, wanted: i64) -> Result<Self> {
        let (dtype, last, each): (_, _, fn(&Tensor, &Tensor) -> _) =
            (self.real.dtype(), self.real.rank() - 1, |a, b| a.mul(b));
        let table =
            |rows: i64, columns: i64| Self::turned(&arange(rows)?.unsqueeze(1)?.mul(arange(columns)?)?, len, dtype);
        if len <= LONGEST_DIRECT {
            return self.times(&table(len, wanted)?, Tensor::matmul);
        }
        let whole = if let Some(rows) = (2..=len.isqrt()).rev().find(|rows| len % rows == 0) {
            // Cooley and Tukey's method transforms the columns of a matrix, turns each element, and transforms the rows.
            let columns = len / rows;
            let down = self
                .map(|x| x.split_axis(last, &[rows.into(), columns.into()])?.transposed())?
                .transform(rows, rows)?;
            let along =
                down.times(&table(columns, rows)?, each)?.map(Tensor::transposed)?.transform(columns, columns)?;
            along.map(|x| x.transposed()?.merge_axes(last..last + 2))?
        } else {
            // Bluestein's method, for a prime length, convolves the signal with a chirp: a wave of rising frequency.
            let padded = (2 * len as u64).next_power_of_two() as i64;
            let distances = arange(padded)?.minimum(arange(padded)?.subtracted_from(padded)?)?;
            let chirp = Self::turned(&distances.mul(&distances)?, 2 * len, dtype)?;
            let spectrum = |x: Self| x.resized(padded)?.transform(padded, padded);
            let product =
                spectrum(self.times(&chirp.resized(len)?, each)?)?.times(&spectrum(chirp.conjugate()?)?, each)?;
            product.inverse(padded)?.resized(len)?.times(&chirp.resized(len)?, each)?
        };
        whole.resized(wanted)
    }

    fn inverse(&self, len: i64) -> Result<Self> {
        self.conjugate()?.transform(len, len)?.conjugate()?.map(|x| x.div(len))
    }
}

fn length(size: &Size) -> Result<i64> {
    let len = trace::specialize(size)?;
    ensure!((1..1 << 30).contains(&len), Value, "a transform cannot have length {len}");
    Ok(len)
}

/// The discrete Fourier transform along `axis`, which is first cut or padded to `len`. A one-sided spectrum is that of
/// a real signal, without the second half, which mirrors the first.
pub fn dft(x: &Tensor, axis: i64, len: Option<Size>, is_inverse: bool, is_one_sided: bool) -> Result<Tensor> {
    let axis = x.axis(axis)?;
    ensure!(axis + 1 < x.rank(), Axis, "the last axis holds the parts of a number, and cannot be transformed");
    let (signal, own) = (Complex::of(&x.move_axis(axis, x.rank() - 2)?)?, &x.shape()[axis]);
    let len = length(&len.unwrap_or_else(|| if is_inverse && is_one_sided { (own - 1) * 2 } else { own.clone() }))?;
    let y = match (is_inverse, is_one_sided) {
        (false, _) => signal.resized(len)?.transform(len, if is_one_sided { len / 2 + 1 } else { len })?.stacked()?,
        (true, false) => signal.resized(len)?.inverse(len)?.stacked()?,
        (true, true) => {
            // Each term that has a mirror image counts twice.
            let counts = arange(len / 2 + 1)?.mul(2)?.rem(len)?.eq(0)?.choose(1, 2)?;
            let real = signal.resized(len / 2 + 1)?.map(|x| x.mul(&counts))?.resized(len)?.inverse(len)?.real;
            real.unsqueeze(real.rank())?
        }
    };
    y.move_axis(x.rank() - 2, axis)
}

/// The short-time Fourier transform of `(batch, samples[, parts])`, in frames of `len` that begin `step` samples apart.
pub fn stft(x: &Tensor, step: i64, window: Option<&Tensor>, len: Option<Size>, is_one_sided: bool) -> Result<Tensor> {
    let x = if x.rank() == 2 { x.unsqueeze(2)? } else { x.clone() };
    let [_, samples, _] = x.sizes("the signal")?;
    let len = length(&len.or_else(|| Some(window?.shape().element_count())).unwrap_or(samples.clone()))?;
    let fits = step > 0 && !samples.surely_less(&len.into());
    ensure!(fits, Value, "frames of {len} in steps of {step} do not suit {samples} samples");
    let places = arange((samples - len).floor_div(&step.into()) + 1)?.mul(step)?.unsqueeze(1)?.add(arange(len)?)?;
    let frames = Complex::of(&x)?.map(|part| {
        let frames = part.take(&places, 1)?;
        window.map_or(Ok(frames.clone()), |window| frames.mul(window.reshape([len])?))
    })?;
    frames.transform(len, if is_one_sided { len / 2 + 1 } else { len })?.stacked()
}

/// The float64 window `constant - first * cos(t) + second * cos(2 * t)`, where `t` goes once round the circle.
pub fn cosine_window(len: Size, [constant, first, second]: [f64; 3], is_periodic: bool) -> Result<Tensor> {
    let angles = arange(&len)?.astype(DType::F64)?.mul(TAU)?.div(len - i64::from(!is_periodic))?;
    angles.cos()?.mul(-first)?.add(constant)?.add(angles.mul(2)?.cos()?.mul(second)?)
}

/// A float64 matrix with a row for each term of a one-sided transform of `len` samples, and a column for each
/// triangular filter. The filters are evenly spaced on the mel scale, from `lowest` to `highest` hertz.
pub fn mel_filters(filters: Size, len: Size, [sample_rate, lowest, highest]: [Tensor; 3]) -> Result<Tensor> {
    let number = |x: &Tensor| x.scalar()?.astype(DType::F64);
    let mel = |hertz| number(hertz)?.div(700)?.log1p()?.mul(2595.0 / LN_10);
    let mels = arange(&filters + 2)?.mul(mel(&highest)?.sub(mel(&lowest)?)?.div(&filters + 2)?)?.add(mel(&lowest)?)?;
    let corners = mels.mul(LN_10 / 2595.0)?.expm1()?.mul(700)?.mul(&len + 1)?.floor_div(number(&sample_rate)?)?;
    let [low, peak, high] = [0usize, 1, 2].map(|start| corners.part(0, start, &filters));
    let (low, peak, high, bins) = (low?, peak?, high?, arange(len.floor_div(&2usize.into()) + 1)?.unsqueeze(1)?);
    let (rising, falling) = (bins.sub(&low)?.div(peak.sub(&low)?)?, high.sub(&bins)?.div(high.sub(&peak)?)?);
    bins.lt(&peak)?.choose(rising, falling)?.maximum(0)?.unless(&bins.eq(&peak)?, 1)
}
