//! Convolution over three spatial axes, as a matrix product whose left operand is never written out.
//!
//! Activations are dense and channels-last: `(batch, depth, height, width, channels)`. A task takes a region of
//! positions and a block of channels, copies what they read into a small padded `window`, and gives the product's
//! tiles the offsets of the positions and of the kernel's taps. `sweep` says which positions and taps there are,
//! and `lanes` puts narrow numbers into the form that dot-product instructions take.

mod correlate;
mod filters;
pub mod integer;
mod lanes;
mod sweep;
mod weight_gradient;
mod window;
pub mod winograd;

use pelton_runtime::memory::{OutOfMemory, Scratch};

pub use correlate::{Target, convolve};
use lanes::TermShape;
pub use lanes::{Lane, Source};
use pelton_gemm::Term;
use sweep::Sweep;
pub use weight_gradient::{weight_gradient, weight_gradient_in_pairs};

/// Output position `o` reads input position `o * stride + k * dilation - padding` through kernel element `k`.
/// Whatever lies outside the input is zero, so `output` implies the padding at the far end.
#[derive(Debug, Clone, Copy)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
}

impl Axis {
    /// Stands in for the leading axes of a convolution that has fewer than three.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, padding: 0 };
}

/// The sizes of a forward convolution. Its gradients take the same.
#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// Input channels in each group.
    pub group_inputs: usize,
    /// Output channels in each group.
    pub group_outputs: usize,
    pub axes: [Axis; 3],
}

impl Geometry {
    pub fn input_len(&self) -> usize {
        self.activation_len(self.group_inputs, |axis| axis.input)
    }

    pub fn output_len(&self) -> usize {
        self.activation_len(self.group_outputs, |axis| axis.output)
    }

    pub fn weight_len(&self) -> usize {
        product([self.groups, self.group_outputs, self.group_inputs, product(self.axes.map(|axis| axis.kernel))])
    }

    /// The lengths of what is read and of what is written. Going backward, the output's gradient is read.
    fn activation_lens(&self, is_backward: bool) -> [usize; 2] {
        let (input, output) = (self.input_len(), self.output_len());
        if is_backward { [output, input] } else { [input, output] }
    }

    /// Whether each channel is convolved alone.
    pub fn is_depthwise(&self) -> bool {
        self.group_inputs == 1 && self.group_outputs == 1
    }

    /// The same convolution, with the source's channels and the kernel's rows counted in terms.
    fn in_terms(mut self, is_backward: bool, term: TermShape) -> Self {
        assert!(term.rows == 1 || !is_backward, "going backward, a kernel's rows may have different phases");
        let channels = if is_backward { &mut self.group_outputs } else { &mut self.group_inputs };
        *channels = channels.div_ceil(term.channels);
        let Axis { kernel, dilation, .. } = &mut self.axes[1];
        (*kernel, *dilation) = (kernel.div_ceil(term.rows), *dilation * term.rows);
        self
    }

    /// The same convolution along a single axis, if no position reads another. That is cut more evenly and cheaply.
    fn flattened(self) -> Self {
        let len = product([self.batch, product(self.axes.map(|axis| axis.input))]);
        let axes = [Axis::UNIT, Axis::UNIT, Axis { input: len, output: len, ..Axis::UNIT }];
        if self.is_pointwise() { Self { batch: 1, axes, ..self } } else { self }
    }

    /// Whether it is a plain matrix product, with a row for each position.
    fn is_pointwise(&self) -> bool {
        let is_plain = |axis: &Axis| (axis.kernel, axis.stride, axis.padding, axis.output) == (1, 1, 0, axis.input);
        self.groups == 1 && self.axes.iter().all(is_plain)
    }

    /// Whether there are so few positions that [`pack`] takes a fair share of a convolution's time.
    pub fn gains_from_packing(&self) -> bool {
        const MOST_POSITIONS: usize = 4096;
        let positions = product([self.batch, product(self.axes.map(|axis| axis.output))]);
        (1..=MOST_POSITIONS).contains(&positions) && self.input_len() > 0 && self.weight_len() > 0
    }

    fn activation_len(&self, group_channels: usize, size: fn(Axis) -> usize) -> usize {
        product([self.batch, self.groups, group_channels, product(self.axes.map(size))])
    }
}

/// Saturates, so that an impossible size never equals a slice's length.
fn product<const N: usize>(sizes: [usize; N]) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// A strided array of shape `(groups * group_outputs, group_inputs, depth, height, width)`.
#[derive(Debug, Clone, Copy)]
pub struct Weights<'a, T> {
    pub data: &'a [T],
    pub strides: [usize; 5],
}

/// The weights as [`convolve`] reads them in this direction. They serve any batch and any spatial sizes.
///
/// # Panics
/// If the weights reach beyond their slice.
pub fn pack<T: Term>(geometry: &Geometry, is_backward: bool, weights: Weights<T>) -> Result<Scratch<T>, OutOfMemory> {
    pack_terms(geometry, is_backward, TermShape::SINGLE, weights)
}

/// As [`pack`], for weights that are narrower than a lane. They go with a [`Source::narrow`].
pub fn pack_narrow<W: bytemuck::Pod + Sync, T: Term + Lane<W>>(
    geometry: &Geometry,
    is_backward: bool,
    weights: Weights<W>,
) -> Result<Scratch<T>, OutOfMemory> {
    if geometry.weight_len() == 0 {
        return Scratch::new(0);
    }
    let (terms, term) = (lanes::weight_terms(geometry, is_backward, weights)?, TermShape::of::<W, T>(geometry));
    let in_terms = geometry.in_terms(is_backward, term);
    let [depth, height, width] = in_terms.axes.map(|axis| axis.kernel);
    let (inputs, taps) = (in_terms.group_inputs, depth * height * width);
    pack_terms(
        geometry,
        is_backward,
        term,
        Weights { data: &terms, strides: [inputs * taps, taps, height * width, width, 1] },
    )
}

fn pack_terms<T: Term>(
    geometry: &Geometry,
    is_backward: bool,
    term: TermShape,
    weights: Weights<T>,
) -> Result<Scratch<T>, OutOfMemory> {
    if geometry.weight_len() == 0 {
        return Scratch::new(0);
    }
    filters::Filters::pack(&Sweep::new(geometry, is_backward, term)?, weights)
}
