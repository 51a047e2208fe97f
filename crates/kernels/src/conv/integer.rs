//! The convolution of bytes with signed weights, with int32 sums that wrap.

use std::num::Wrapping;

use bytemuck::{Pod, cast_slice};
use pelton_gemm::formats::Group;
use pelton_gemm::integer::SEVEN_BITS;
use pelton_gemm::{Epilogue, Extras, Term};
use pelton_runtime::memory::{OutOfMemory, Scratch};

use super::lanes::unsigned;
use super::sweep::{indices, offset};
use super::{Geometry, Lane, Source, Target, Weights, pack_narrow};

/// Weights as the tiles read them.
pub struct Packed {
    terms: Terms,
    /// The sum of each filter, through which the source's zero point comes in.
    sums: Scratch<i32>,
}

enum Terms {
    Bytes(Scratch<Group<i8, 4>>),
    /// For weights on which the kernel for bytes would saturate.
    Widened(Scratch<Group<i16, 2>>),
}

impl Packed {
    /// # Panics
    /// If the weights reach beyond their slice.
    pub fn new(geometry: &Geometry, weights: Weights<i8>) -> Result<Self, OutOfMemory> {
        let [output_stride, input_stride, tap_strides @ ..] = weights.strides;
        let (mut sums, mut are_small) = (Scratch::zeroed(geometry.groups * geometry.group_outputs)?, true);
        for tap in indices(geometry.axes.map(|axis| axis.kernel)).filter(|_| geometry.weight_len() > 0) {
            for (output, sum) in sums.iter_mut().enumerate() {
                let filter = &weights.data[output * output_stride + offset(tap, tap_strides)..];
                for weight in (0..geometry.group_inputs).map(|input| filter[input * input_stride]) {
                    *sum = i32::wrapping_add(*sum, weight.into());
                    are_small &= SEVEN_BITS.contains(&weight);
                }
            }
        }
        let terms = match are_small || !Group::<i8, 4>::kernel().saturates {
            true => Terms::Bytes(pack_narrow(geometry, false, weights)?),
            false => Terms::Widened(pack_narrow(geometry, false, weights)?),
        };
        Ok(Self { terms, sums })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.sums)
            + match &self.terms {
                Terms::Bytes(terms) => size_of_val(&**terms),
                Terms::Widened(terms) => size_of_val(&**terms),
            }
    }
}

/// A byte of a source.
pub trait Byte: Pod {
    /// The number that the tiles multiply in its place.
    fn unsigned(self) -> u8;
}

impl Byte for u8 {
    fn unsigned(self) -> u8 {
        self
    }
}

impl Byte for i8 {
    fn unsigned(self) -> u8 {
        unsigned(self)
    }
}

/// Convolves `source - zero`, and adds the bias.
///
/// # Panics
/// If a slice's length disagrees with the geometry.
pub fn convolve<S: Byte>(
    geometry: &Geometry,
    (source, zero): (&[S], S),
    Packed { terms, sums }: &Packed,
    bias: &[i32],
    epilogue: Option<Epilogue>,
    target: Target<Wrapping<i32>>,
) -> Result<(), OutOfMemory>
where
    Group<u8, 4>: Lane<S>,
    Group<u16, 2>: Lane<S>,
{
    // The padding holds the zero point too, so each sum is too large by the same multiple of its filter's sum. Without
    // any source, the sums are the bias alone.
    let excess = if source.is_empty() { 0 } else { i32::from(zero.unsigned()) };
    let mut start = Scratch::new(bias.len())?;
    for ((start, bias), sum) in start.iter_mut().zip(bias).zip(&**sums) {
        *start = bias.wrapping_sub(sum.wrapping_mul(excess));
    }
    let extras = Extras { bias: Some(cast_slice::<i32, Wrapping<i32>>(&start)), packed: None, epilogue };
    match terms {
        Terms::Bytes(filters) => {
            super::convolve(geometry, false, Source::narrow(geometry, source, zero), filters, extras, target)
        }
        Terms::Widened(filters) => {
            super::convolve(geometry, false, Source::narrow(geometry, source, zero), filters, extras, target)
        }
    }
}
