//! Winograd's method for 3 × 3 kernels in float32, which needs up to four times fewer multiplications.
//!
//! The source under each tile of the target is transformed to a square of points, and so is each kernel. At each point,
//! the sum over channels is a plain matrix product, with a row for each tile. A last transform gives the tile.
//! Where that would be inaccurate, as `bounds` tells, the direct sum takes over.

/// A loop of up to six steps. The compiler would not unroll the large ones, and their values would go through memory.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => { unrolled!($index, $count, $body, 0 1 2 3 4 5) };
    ($index:ident, $count:expr, $body:block, $($at:literal)*) => {{ $(if $at < $count { let $index = $at; $body })* }};
}

mod bounds;
mod correlate;
mod tiles;
mod transforms;
mod weight_gradient;

use pelton_runtime::memory::{OutOfMemory, Scratch};

use self::tiles::Tiles;
use super::correlate::{Part, run_parts};
use super::{Axis, Geometry, Weights};
use pelton_gemm::{Epilogue, Extras};

/// With fewer channels on either side, the transforms cost more than they save.
const FEWEST_CHANNELS: usize = 16;
/// Fetching a weight from memory takes as long as this many multiply-adds.
const WEIGHT_COST: f64 = 16.0;
/// And so many go into transforming one channel at one point.
const POINT_COST: f64 = 6.0;

/// The method with tiles of one size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Winograd {
    Two = 2,
    Four = 4,
}

impl Winograd {
    /// The size that is clearly faster than the direct sum, if any. It depends on nothing but the geometry.
    pub fn choose(geometry: &Geometry, is_backward: bool) -> Option<Self> {
        let is_plain = |axis: &Axis| (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) && axis.padding <= 2;
        let [depth, space @ ..] = &geometry.axes;
        let is_flat = (depth.input, depth.output, depth.kernel, depth.padding) == (1, 1, 1, 0);
        let is_wide = geometry.groups == 1 && geometry.group_inputs.min(geometry.group_outputs) >= FEWEST_CHANNELS;
        if !(is_wide && is_flat && space.iter().all(is_plain))
            || geometry.input_len() == 0
            || geometry.output_len() == 0
        {
            return None;
        }
        // Costs are for each pair of channels.
        let transforms = POINT_COST / geometry.group_inputs as f64 + POINT_COST / geometry.group_outputs as f64;
        let count = |side: usize| Tiles::new(geometry, is_backward, side).count() as f64;
        let cost = |method: &Self| {
            let (side, tiles) = (*method as usize, count(*method as usize));
            (side + 2).pow(2) as f64 * (tiles.max(WEIGHT_COST) + tiles * transforms)
        };
        let best = [Self::Two, Self::Four].into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b)));
        best.filter(|best| cost(best) < 0.8 * 9.0 * count(1).max(WEIGHT_COST))
    }

    /// The transformed weights. They serve any geometry for which this method is chosen.
    ///
    /// # Panics
    /// If the weights reach beyond their slice.
    pub fn pack(
        self,
        geometry: &Geometry,
        is_backward: bool,
        weights: Weights<f32>,
    ) -> Result<Scratch<f32>, OutOfMemory> {
        correlate::pack(&Tiles::new(geometry, is_backward, self as usize), is_backward, weights)
    }

    /// The convolution, or its transpose. The target is complete once the remainder has been summed too.
    ///
    /// # Panics
    /// If a slice's length disagrees with the geometry.
    pub fn convolve(
        self,
        (geometry, is_backward): (&Geometry, bool),
        [source, packed]: [&[f32]; 2],
        epilogue: Option<Epilogue>,
        target: &mut [f32],
    ) -> Result<Remainder, OutOfMemory> {
        assert_eq!(target.len(), if is_backward { geometry.input_len() } else { geometry.output_len() });
        let tiles = Tiles::new(geometry, is_backward, self as usize);
        let parts = correlate::run(&tiles, source, packed, epilogue, target)?;
        Ok(Remainder { geometry: *geometry, is_backward, parts })
    }
}

/// The results that the method could not give accurately, and that the epilogue has not seen.
#[must_use]
pub struct Remainder {
    geometry: Geometry,
    is_backward: bool,
    parts: Vec<Part>,
}

impl Remainder {
    /// How many results it has.
    pub fn len(&self) -> usize {
        self.parts.iter().map(Part::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// Writes them by the direct sum, given the source and the filters that [`pack`](super::pack) makes.
    ///
    /// # Panics
    /// If a slice's length disagrees with the geometry.
    pub fn sum(self, factors: [&[f32]; 2], epilogue: Option<Epilogue>, target: &mut [f32]) -> Result<(), OutOfMemory> {
        assert_eq!([factors[0].len(), target.len()], self.geometry.activation_lens(self.is_backward));
        let extras = Extras { epilogue, ..Extras::default() };
        run_parts((&self.geometry, self.is_backward), &self.parts, factors, extras, target)
    }
}

/// As [`conv::weight_gradient`](super::weight_gradient), by whichever method is faster.
///
/// # Panics
/// If a slice's length disagrees with the geometry.
pub fn weight_gradient(
    geometry: &Geometry,
    input: &[f32],
    output_gradient: &[f32],
    gradient: &mut [f32],
) -> Result<(), OutOfMemory> {
    if Winograd::choose(geometry, false) != Some(Winograd::Four) {
        return super::weight_gradient(geometry, input, output_gradient, gradient);
    }
    assert_eq!(gradient.len(), geometry.weight_len());
    weight_gradient::run(geometry, input, output_gradient, gradient)
}
