//! Quantizes a matrix, with a search for the scale and the zero point that give each block its least squared error.

use half::{bf16, f16};
use pelton_ir::{Decoding, Scheme};
use pelton_runtime::{pool, sync};

use super::QuantizedMatrix;
use crate::prelude::*;

/// So many numbers are read and quantized at a time, so that no float copy of a large matrix is needed.
const CHUNK: usize = 1 << 20;
/// The search tries grids that span a block's range in so many more steps than the codes have. A finer grid clips the
/// extremes, but rounds all other numbers more closely.
const EXTRA_STEPS: [f32; 14] = [0.0, -0.6, -0.4, -0.2, 0.2, 0.4, 0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0];
const LANES: usize = 8;

/// The formats that other runtimes have kernels for, too.
pub fn check_format(bits: usize, block: usize) -> Result<()> {
    ensure!(matches!(bits, 2 | 4 | 8), Value, "quantize: bits must be 2, 4 or 8, not {bits}");
    ensure!(
        matches!(block, 16 | 32 | 64 | 128 | 256),
        Value,
        "quantize: block must be 16, 32, 64, 128 or 256, not {block}"
    );
    Ok(())
}

/// The matrix has zero points, and its scales have the dtype of `weight`. It waits for the values.
pub fn quantize(weight: &Tensor, bits: usize, block: usize) -> Result<QuantizedMatrix> {
    check_format(bits, block)?;
    let ([outputs, inputs], dtype) = (weight.sizes("the weight")?, weight.dtype());
    let (outputs, inputs) = (outputs.known()?, inputs.known()?);
    ensure!(dtype.is_float() && outputs * inputs > 0, Value, "quantize: needs floats, not {}", weight.ty());
    let (blocks, rows_per_chunk) = (inputs.div_ceil(block), CHUNK.div_ceil(inputs));
    let (mut codes, mut grids) = (Vec::with_capacity(outputs * inputs), Vec::with_capacity(outputs * blocks));
    for first in (0..outputs).step_by(rows_per_chunk) {
        sync::poll()?;
        let rows = rows_per_chunk.min(outputs - first);
        let numbers: Vec<f32> = weight.detach().part(0, first, rows)?.to_vec()?;
        let is_usable = numbers.iter().fold(true, |all, x| all & (x.abs() < 1e37));
        ensure!(is_usable, Value, "quantize: the weight has a NaN, an infinity or a number over 1e37");
        let block_at =
            |at: usize| &numbers[at / blocks * inputs..][at % blocks * block..inputs.min((at % blocks + 1) * block)];
        let mut found = vec![Grid::default(); rows * blocks];
        pool::for_each_chunk(&mut found, 4096 / block, |first, grids| {
            grids.iter_mut().zip(first..).for_each(|(grid, at)| *grid = Grid::best(block_at(at), bits, dtype));
        });
        for (at, grid) in found.iter().enumerate() {
            codes.extend(block_at(at).iter().map(|&x| (grid.level(x) + grid.zero) as u8));
        }
        grids.extend(found);
    }
    let (scales, zeros): (Vec<_>, Vec<_>) = grids.iter().map(|grid| (grid.scale, grid.zero as u8)).unzip();
    let matrix = QuantizedMatrix::from_codes(
        Scheme { bits, block, inputs, decoding: Decoding::ZeroPoints },
        &Tensor::from_slice(&codes, [outputs, inputs])?,
        Tensor::from_slice(&scales, [outputs, blocks])?.astype(dtype)?,
        Some(Tensor::from_slice(&zeros, [outputs, blocks])?),
    )?;
    let parts = matrix.parts.iter().map(|part| part.to_device(weight.device())).collect::<Result<_>>()?;
    Ok(QuantizedMatrix { parts, ..matrix })
}

/// The numbers `(code - zero) * scale`, for the codes from 0 to `top`. Zero is always one of them.
#[derive(Clone, Copy, Default)]
struct Grid {
    scale: f32,
    zero: f32,
    top: f32,
}

impl Grid {
    /// The nearest code, less the zero point.
    #[inline]
    fn level(self, x: f32) -> f32 {
        // Adding this constant and taking it off again rounds to a whole number, in a way that vectorizes.
        const ROUNDER: f32 = (3 << 22) as f32;
        let (steps, low, high) = (x / self.scale, -self.zero, self.top - self.zero);
        let steps = if steps > low { steps } else { low };
        (if steps < high { steps } else { high } + ROUNDER) - ROUNDER
    }

    /// The squared error in units of `unit`, and the factor on the scale that would suit the same codes best.
    fn fit(self, numbers: &[[f32; LANES]], unit: f32) -> (f32, f32) {
        let (mut errors, mut products, mut squares) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        let (scale, inverse) = (self.scale / unit, 1.0 / unit);
        for numbers in numbers {
            for (lane, &x) in numbers.iter().enumerate() {
                let (x, rounded) = (x * inverse, self.level(x) * scale);
                errors[lane] += (x - rounded) * (x - rounded);
                products[lane] += x * rounded;
                squares[lane] += rounded * rounded;
            }
        }
        let [error, product, square] = [errors, products, squares].map(|lanes| lanes.iter().sum::<f32>());
        (error, if square > 0.0 { product / square } else { 1.0 })
    }

    /// The first grid that is tried is that of plain rounding, so the result is never worse than that.
    fn best(block: &[f32], bits: usize, dtype: DType) -> Self {
        let (low, high) = block.iter().fold((0.0, 0.0), |(low, high), &x| (x.min(low), x.max(high)));
        let (top, range) = (((1 << bits) - 1) as f32, (high - low).max(f32::MIN_POSITIVE * 512.0));
        let mut padded = [0.0; 256];
        padded[..block.len()].copy_from_slice(block);
        let numbers = &padded.as_chunks().0[..block.len().div_ceil(LANES)];
        // A grid is judged with its scale as that will be stored.
        let stored = |scale: f32| match dtype {
            DType::F16 => f16::from_f32(scale).max(f16::MIN_POSITIVE_SUBNORMAL).min(f16::MAX).to_f32(),
            DType::BF16 => bf16::from_f32(scale).to_f32(),
            _ => scale,
        };
        let (mut best, mut least) = (Self::default(), f32::INFINITY);
        for extra in EXTRA_STEPS {
            let scale = stored(range / (top + extra));
            let zero = (top / 2.0 - (low + high) / 2.0 / scale + 0.5).clamp(0.0, top) as u8;
            let tried = Self { scale, zero: zero.into(), top };
            let (error, factor) = tried.fit(numbers, range);
            let refined = Self { scale: stored(scale * factor), ..tried };
            for (grid, error) in [(tried, error), (refined, refined.fit(numbers, range).0)] {
                if error < least {
                    (best, least) = (grid, error);
                }
            }
        }
        best
    }
}
