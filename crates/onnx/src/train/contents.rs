//! Tells masks and computed tables from learned weights, by their values.

use pelton_ir::{Result, Size};
use pelton_tensor::Tensor;

use super::Role;

/// Only the first elements are looked at, so that a large table's pages stay on disk.
const MOST_READ: usize = 1 << 18;
/// A softmax gives no weight to a score that has been lowered by this.
const HIDING: f64 = -50.0;
/// Fewer numbers than these can be regular or round by chance, or because somebody typed them in.
const LEAST_TABLE: usize = 64;
const LEAST_TABLE_OF_FACTORS: usize = 1024;

pub(super) struct Usage {
    /// Whether the model's author named it, and not as a mask.
    pub has_weights_name: bool,
    pub is_factor: bool,
}

/// Its first rows, and the length of one.
fn leading_rows(x: &Tensor) -> Result<(Vec<f64>, usize)> {
    let lens: Vec<_> = x.shape().iter().filter(|len| **len != Size::ONE).collect();
    let width = lens.last().map_or(Ok(1), |len| len.known())?.max(1);
    let rows = (MOST_READ / width).max(2).min(x.ty().known_elements() / width);
    Ok((x.flat()?.part(0, Size::ZERO, rows * width)?.to_vec()?, width))
}

pub(super) fn role(x: &Tensor, usage: Usage) -> Result<Role> {
    let axes = x.shape().iter().filter(|len| **len != Size::ONE).count();
    // A layer's matrix that is a table is rare, and reading every one would load the whole file.
    if usage.is_factor && x.ty().known_elements() > MOST_READ {
        return Ok(Role::Parameter);
    }
    let (values, width) = leading_rows(x)?;
    let all = |holds: fn(f64) -> bool| values.iter().all(|&value| holds(value));
    let is_uniform = values.iter().all(|&value| value == values[0]);
    // What is uniform has most often been initialized, and not yet trained.
    let is_fresh = is_uniform && (axes <= 1 || usage.has_weights_name);
    let is_large = values.len() >= if usage.is_factor { LEAST_TABLE_OF_FACTORS } else { LEAST_TABLE };
    let is_formula = || match usage.is_factor {
        true => is_large && (is_sinusoidal(&values, width) || is_filter_bank(&values)),
        false if is_large && (all(|value| (value * 4.0).fract() == 0.0) || is_symmetric(&values)) => true,
        false => is_sinusoidal(&values, width) || are_slopes(&values) || (is_large && rows_progress(&values, width)),
    };
    Ok(match () {
        () if values.iter().any(|&value| value.is_infinite())
            || (!is_uniform && all(|value| value == 0.0 || value <= HIDING)) =>
        {
            Role::Mask
        }
        () if is_fresh => Role::Parameter,
        () if is_uniform || (!usage.is_factor && all(|value| value == 0.0 || value == 1.0)) => Role::Mask,
        () if is_formula() => Role::Table,
        () => Role::Parameter,
    })
}

/// As a window function is, with or without its first element.
fn is_symmetric(values: &[f64]) -> bool {
    [values, &values[1..]].iter().any(|run| run.iter().zip(run.iter().rev()).all(|(a, b)| (a - b).abs() < 1e-6))
}

/// Mel filters are nowhere negative, and nearly everywhere zero.
fn is_filter_bank(values: &[f64]) -> bool {
    values.iter().all(|&value| value >= 0.0) && values.iter().filter(|&&value| value > 0.0).count() < values.len() / 8
}

/// Whether it is all zeros or all ones.
pub(super) fn is_neutral(x: &Tensor) -> Result<bool> {
    let (values, _) = leading_rows(x)?;
    Ok([0.0, 1.0].iter().any(|neutral| values.iter().all(|value| value == neutral)))
}

/// ALiBi's slopes are negative powers of two, with exponents in sixteenths for up to 128 heads.
fn are_slopes(values: &[f64]) -> bool {
    let mut exponents = values.iter().map(|value| value.abs().log2() * 16.0);
    values.len() >= 4 && exponents.all(|exponent| exponent < -0.5 && (exponent - exponent.round()).abs() < 1e-3)
}

fn is_close(a: f64, b: f64, tolerance: f64) -> bool {
    (a - b).abs() <= tolerance * a.abs().max(b.abs())
}

/// Whether each row goes in equal steps, as positions and ALiBi's biases do. The steps may change their sign.
fn rows_progress(values: &[f64], width: usize) -> bool {
    let progresses = |row: &[f64]| {
        row.windows(3).all(|three| is_close((three[1] - three[0]).abs(), (three[2] - three[1]).abs(), 1e-3))
    };
    width >= 4 && values.chunks(width).all(progresses)
}

/// Whether it goes in equal steps or by an equal factor, as the frequencies of rotary positions do.
pub(super) fn is_progression(x: &Tensor) -> Result<bool> {
    let (values, width) = leading_rows(x)?;
    let logs: Vec<_> = values.iter().map(|value| value.ln()).collect();
    Ok(values.is_sorted_by(|a, b| a >= b) || rows_progress(&values, width) || rows_progress(&logs, width))
}

/// Whether each column is a sine wave down the rows: then `x[i - 1] + x[i + 1]` is in proportion to `x[i]`.
fn is_sinusoidal(values: &[f64], width: usize) -> bool {
    // The first rows may be for padding, and zero.
    const SKIPPED: usize = 2;
    let is_wave = |column: usize| {
        let wave: Vec<_> = values.iter().skip(SKIPPED * width + column).step_by(width).copied().collect();
        let dot = |with: fn(&[f64]) -> f64| wave.windows(3).map(|three| three[1] * with(three)).sum::<f64>();
        let factor = dot(|three| three[0] + three[2]) / dot(|three| three[1]).max(f64::MIN_POSITIVE);
        wave.windows(3).all(|three| (three[0] + three[2] - factor * three[1]).abs() < 4e-3)
    };
    let largest = values.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    let is_ramp = values.is_sorted() || values.iter().rev().is_sorted();
    values.len() / width >= SKIPPED + 5 && (0.5..=1.001).contains(&largest) && !is_ramp && (0..width).all(is_wave)
}
