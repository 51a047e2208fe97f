//! The factors of a convolution as the lanes that tiles multiply.
//!
//! A dot-product instruction takes several numbers as one *term*: neighbouring channels or, in a depthwise convolution
//! of bytes, one channel under several rows of the kernel. A source whose memory already consists
//! of such terms is read in place, and any other is converted while its windows are copied.

use bytemuck::{Pod, cast, cast_slice, try_cast_slice};
use half::bf16;
use pelton_gemm::TASK_WORK;
use pelton_gemm::formats::{Group, Pair};
use pelton_runtime::memory::{OutOfMemory, Scratch};
use pelton_runtime::pool;
use pelton_simd::{Shuffle, Widen, dispatch, vectorized};

use super::sweep::{indices, offset, table};
use super::{Geometry, Weights, product};

/// A lane that holds some numbers which are stored as `S`.
pub trait Lane<S>: Pod + Send + Sync {
    const NUMBERS: usize;
    /// Whether the numbers keep their bits in it.
    const KEEPS_BITS: bool = true;

    /// The lane of `number(0)`, `number(1)` and so on. Where that gives nothing, the lane holds zero.
    fn from_fn(number: impl Fn(usize) -> Option<S>) -> Self;
}

macro_rules! lanes {
    ($($lane:ty: $stored:ty, $count:literal, |$numbers:pat_param| $made:expr;)+) => {$(
        impl Lane<$stored> for $lane {
            const NUMBERS: usize = $count;

            #[inline(always)]
            fn from_fn(number: impl Fn(usize) -> Option<$stored>) -> Self {
                let $numbers: [$stored; $count] = std::array::from_fn(|at| number(at).unwrap_or_default());
                $made
            }
        }
    )+};
}

// The groups are built as integers, which the compiler vectorizes far better than arrays.
lanes! {
    f32: f32, 1, |[x]| x;
    f64: f64, 1, |[x]| x;
    f32: bf16, 1, |[x]| f32::from_bits(u32::from(x.to_bits()) << 16);
    Pair: bf16, 2, |[a, b]| joined([a.to_bits(), b.to_bits()]);
    Group<u8, 4>: u8, 4, |bytes| joined(bytes);
    Group<i8, 4>: i8, 4, |[a, b, c, d]| joined([a as u8, b as u8, c as u8, d as u8]);
    Group<u16, 2>: u8, 2, |[a, b]| joined([u16::from(a), u16::from(b)]);
    Group<i16, 2>: i8, 2, |[a, b]| joined([i16::from(a) as u16, i16::from(b) as u16]);
}

/// The tiles take unsigned bytes on the left, so a signed one stands there as itself plus 128.
macro_rules! shifted_lanes {
    ($($lane:ty),+) => {$(
        impl Lane<i8> for $lane {
            const NUMBERS: usize = <Self as Lane<u8>>::NUMBERS;
            const KEEPS_BITS: bool = false;

            #[inline(always)]
            fn from_fn(number: impl Fn(usize) -> Option<i8>) -> Self {
                Lane::<u8>::from_fn(|at| number(at).map(unsigned))
            }
        }
    )+};
}

shifted_lanes!(Group<u8, 4>, Group<u16, 2>);

#[inline(always)]
pub(super) fn unsigned(byte: i8) -> u8 {
    byte as u8 ^ 0x80
}

#[inline(always)]
fn joined<T: Into<u32> + Copy, const N: usize, L: Pod>(parts: [T; N]) -> L {
    cast((0..N).fold(0u32, |word, at| word | parts[at].into() << (at * 32 / N)).to_le())
}

/// Which numbers make one term: neighbouring channels, or else the same channel under several rows of the kernel.
#[derive(Clone, Copy)]
pub(super) struct TermShape {
    pub channels: usize,
    pub rows: usize,
}

impl TermShape {
    pub const SINGLE: Self = Self { channels: 1, rows: 1 };

    pub fn of<S, L: Lane<S>>(geometry: &Geometry) -> Self {
        match geometry.is_depthwise() {
            false => Self { channels: L::NUMBERS, rows: 1 },
            // A term may reach past the kernel, where its weights are zero. Only in integers does that give zero.
            true if size_of::<S>() == 1 => Self { channels: 1, rows: L::NUMBERS },
            true => Self::SINGLE,
        }
    }
}

/// The most rows in a term.
const ROWS: usize = 4;

/// Some channels at evenly spaced positions of a source, in each row of a term.
struct Runs<'a, L> {
    bytes: &'a [u8],
    /// Where each row begins, counted in channels, unless it is padding. At least one is not.
    firsts: [Option<usize>; ROWS],
    stride: usize,
    channels: usize,
    padding: L,
}

/// The activations that a convolution reads: dense, and channels-last.
#[derive(Clone, Copy)]
pub struct Source<'a, L> {
    pub(super) bytes: &'a [u8],
    pub(super) term: TermShape,
    /// The size of a channel as it is stored.
    pub(super) channel_bytes: usize,
    keeps_bits: bool,
    /// The kernel's number of rows, and their dilation.
    kernel_rows: [usize; 2],
    /// Writes the lanes of each position, one after the other.
    convert: fn(Runs<L>, &mut [L]),
    /// What lies outside the source.
    padding: L,
}

impl<'a, L: Pod> Source<'a, L> {
    /// A source whose elements are the lanes themselves.
    pub fn plain(lanes: &'a [L]) -> Self {
        let convert = |from: Runs<L>, to: &mut [L]| {
            let positions = cast_slice::<_, L>(from.bytes)[from.firsts[0].unwrap_or_default()..].chunks(from.stride);
            to.chunks_exact_mut(from.channels)
                .zip(positions)
                .for_each(|(to, from)| to.copy_from_slice(&from[..to.len()]));
        };
        let (bytes, term, channel_bytes) = (cast_slice(lanes), TermShape::SINGLE, size_of::<L>());
        Self { bytes, term, channel_bytes, keeps_bits: true, kernel_rows: [1, 1], convert, padding: L::zeroed() }
    }

    /// A source of narrow numbers, which is surrounded by `padding`.
    pub fn narrow<S: Pod>(geometry: &Geometry, numbers: &'a [S], padding: S) -> Self
    where
        L: Lane<S>,
    {
        let term = TermShape::of::<S, L>(geometry);
        let convert = match term {
            TermShape { rows: 2.., .. } => across_rows::<S, L>,
            TermShape { channels: 1, .. } => across_channels::<S, L, true>,
            _ => across_channels::<S, L, false>,
        };
        Self {
            bytes: cast_slice(numbers),
            term,
            channel_bytes: size_of::<S>(),
            keeps_bits: L::KEEPS_BITS,
            kernel_rows: [geometry.axes[1].kernel, geometry.axes[1].dilation],
            convert,
            padding: L::from_fn(|at| (at < term.channels * term.rows).then_some(padding)),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len() / self.channel_bytes
    }

    /// Its own memory as lanes, if each group of so many channels consists of whole and aligned ones.
    pub(super) fn in_place(&self, group_channels: usize) -> Option<&'a [L]> {
        let fills = self.keeps_bits && self.term.channels * self.channel_bytes == size_of::<L>();
        try_cast_slice(self.bytes).ok().filter(|_| fills && group_channels.is_multiple_of(self.term.channels))
    }

    /// The rows that a term reads if it begins at this one.
    #[inline]
    pub(super) fn rows_from(&self, row: usize) -> [Option<usize>; ROWS] {
        let [count, dilation] = self.kernel_rows;
        std::array::from_fn(|at| (at < self.term.rows.min(count)).then(|| row.wrapping_add(at * dilation)))
    }

    /// Writes the lanes of `channels` channels at each of `count` positions. `firsts` and `stride` count channels.
    #[inline]
    pub(super) fn copy(
        &self,
        (firsts, stride): ([Option<usize>; ROWS], usize),
        [count, channels]: [usize; 2],
        to: &mut [L],
    ) {
        if firsts == [None; ROWS] {
            return to.fill(self.padding);
        }
        let is_one_run = stride == channels && channels.is_multiple_of(self.term.channels);
        let [stride, channels] = if is_one_run { [count * channels; 2] } else { [stride, channels] };
        (self.convert)(Runs { bytes: self.bytes, firsts, stride, channels, padding: self.padding }, to);
    }
}

/// If `IS_SINGLE`, each lane gets one number, however many it has room for.
fn across_channels<S: Pod, L: Lane<S>, const IS_SINGLE: bool>(from: Runs<L>, to: &mut [L]) {
    let (count, Runs { bytes, firsts, stride, channels, .. }) = (if IS_SINGLE { 1 } else { L::NUMBERS }, from);
    let numbers = &cast_slice::<_, S>(bytes)[firsts[0].unwrap_or_default()..];
    vectorized(
        #[inline(always)]
        || {
            if [stride, channels, count] == [3, 3, 4] {
                // The pixels of an image are too short for the loops below.
                let pixels = to.iter_mut().zip(numbers.as_chunks::<3>().0);
                return pixels.for_each(|(to, pixel)| *to = L::from_fn(|at| pixel.get(at).copied()));
            }
            for (to, position) in to.chunks_exact_mut(channels.div_ceil(count)).zip(numbers.chunks(stride)) {
                let (whole, rest) = position[..channels].split_at(channels - channels % count);
                for (to, numbers) in to.iter_mut().zip(whole.chunks_exact(count)) {
                    *to = L::from_fn(|at| numbers.get(at).copied());
                }
                if let Some(last) = to.get_mut(channels / count) {
                    *last = L::from_fn(|at| rest.get(at).copied());
                }
            }
        },
    );
}

/// A row of padding is read from another row, and then masked, so that the loop has no branch.
fn across_rows<S: Pod, L: Lane<S>>(Runs { bytes, firsts, stride, channels, padding }: Runs<L>, to: &mut [L]) {
    let (numbers, any) = (cast_slice::<_, S>(bytes), firsts.into_iter().flatten().next().unwrap_or_default());
    assert_eq!([size_of::<S>(), size_of::<L>()], [1, 4]);
    let bits = 32 / L::NUMBERS;
    let field = |at: usize| firsts[at].map_or(0, |_| u32::MAX >> (32 - bits) << (at * bits));
    let kept = (0..L::NUMBERS).map(field).sum::<u32>().to_le();
    let filled = cast::<_, u32>(padding) & !kept;
    let begins = [0, 1, 2, 3].map(|at| firsts[at].unwrap_or(any));
    let (flipped, has_last) = (cast::<_, u32>(L::from_fn(|_| Some(S::zeroed()))), firsts[3].is_some());
    dispatch!(|V| {
        let [flip, keep, fill] = [V::from_bits(flipped), V::from_bits(kept), V::from_bits(filled)];
        for (position, to) in to.chunks_exact_mut(channels).enumerate() {
            let (start, whole) = (position * stride, channels - channels % V::LANES);
            let row = |at: usize| &numbers[begins[at] + start..][..channels];
            let rows @ [a, b, c, d] = [row(0), row(1), row(2), row(3)];
            for vector in 0..whole / V::LANES {
                let first = vector * V::LANES;
                // SAFETY: the rows are bytes, and they and `to` have a whole vector's elements from `first` on.
                unsafe {
                    let mut lanes = V::read_u8(a.as_ptr().add(first).cast());
                    lanes = lanes | V::read_u8(b.as_ptr().add(first).cast()).shift_left(32 / L::NUMBERS as i32);
                    if L::NUMBERS > 2 {
                        lanes = lanes | V::read_u8(c.as_ptr().add(first).cast()).shift_left(16);
                    }
                    if has_last {
                        lanes = lanes | V::read_u8(d.as_ptr().add(first).cast()).shift_left(24);
                    }
                    ((lanes ^ flip) & keep | fill).write_all(to.as_mut_ptr().add(first).cast());
                }
            }
            for channel in whole..channels {
                to[channel] = cast(cast::<_, u32>(L::from_fn(|at| Some(rows[at][channel]))) & kept | filled);
            }
        }
    });
}

/// Gathers the weights into terms. The result is dense, for the geometry that counts those terms.
pub(super) fn weight_terms<W: Pod + Sync, T: Lane<W>>(
    geometry: &Geometry,
    is_backward: bool,
    weights: Weights<W>,
) -> Result<Scratch<T>, OutOfMemory> {
    let term = TermShape::of::<W, T>(geometry);
    let (in_terms, count) = (geometry.in_terms(is_backward, term), term.channels);
    let [output_stride, input_stride, tap_strides @ ..] = weights.strides;
    let tap = |[depth, row, col]: [usize; 3]| {
        (offset([depth, row * term.rows, col], tap_strides), term.rows.min(geometry.axes[1].kernel - row * term.rows))
    };
    let taps = table(indices(in_terms.axes.map(|axis| axis.kernel)).map(tap))?;
    let row_len = in_terms.group_inputs * taps.len();
    let mut terms = Scratch::new(product([in_terms.groups, in_terms.group_outputs, row_len]))?;
    pool::for_each_chunk(&mut terms, (TASK_WORK / 32).next_multiple_of(row_len), |at, rows| {
        for (terms, row) in rows.chunks_mut(row_len).zip(at / row_len..) {
            let (group, output) = (row / in_terms.group_outputs, row % in_terms.group_outputs);
            let output = if is_backward { output * count } else { output };
            let filter = &weights.data[(group * geometry.group_outputs + output) * output_stride..];
            for (input, terms) in terms.chunks_exact_mut(taps.len()).enumerate() {
                let (first, step, left) = match is_backward {
                    _ if term.rows > 1 => (0, tap_strides[1], 1),
                    false => (input * count * input_stride, input_stride, geometry.group_inputs - input * count),
                    true => (input * input_stride, output_stride, geometry.group_outputs - output),
                };
                for (term, (tap, rows)) in terms.iter_mut().zip(&taps) {
                    *term = T::from_fn(|at| (at < left.min(count) * rows).then(|| filter[first + tap + at * step]));
                }
            }
        }
    });
    Ok(terms)
}

/// Joins each two images of a batch into one image of pairs. An odd last image is joined with zeros.
pub(super) fn paired_images(images: &[bf16], batch: usize) -> Result<Scratch<Pair>, OutOfMemory> {
    let len = images.len() / batch;
    let mut pairs = Scratch::new(batch.div_ceil(2) * len)?;
    pool::for_each_chunk(&mut pairs, TASK_WORK / 16, |mut at, mut pairs| {
        while !pairs.is_empty() {
            let (run, rest) = pairs.split_at_mut(pairs.len().min(len - at % len));
            let first = &images[at / len * 2 * len + at % len..];
            vectorized(
                #[inline(always)]
                || match first.get(len..len + run.len()) {
                    Some(second) => {
                        let halves = first.iter().zip(second);
                        run.iter_mut().zip(halves).for_each(|(to, (a, b))| *to = joined([a.to_bits(), b.to_bits()]));
                    }
                    None => run.iter_mut().zip(first).for_each(|(to, a)| *to = joined([a.to_bits(), 0])),
                },
            );
            (at, pairs) = (at + run.len(), rest);
        }
    });
    Ok(pairs)
}
