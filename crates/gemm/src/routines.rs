//! The inner loops, compiled once for each type of term and instruction set.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256, __m256d, __m512, __m512d};
use std::ops::{Add, Mul};

use bytemuck::Pod;

use super::tile::{Strip, StripLayout};
use super::{Matrix, Start, Upcoming};
use pelton_simd::Isa;

/// A multiple of every vector's lanes and every tallest tile's height.
pub(crate) const STRIP_ROWS: usize = 48;
pub(crate) const DOT_ROWS: usize = 4;
/// The panels of a [`StripLayout::Abreast`] tile.
pub(crate) const ABREAST: usize = 4;

/// What the factors of a product consist of.
pub trait Term: Pod + Default + Send + Sync + Add<Output = Self> + Mul<Output = Self> + Into<f64> {
    #[doc(hidden)]
    fn rounded(value: f64) -> Self;

    #[doc(hidden)]
    fn routines() -> &'static Routines<Self>;
}

/// A term whose products commute.
pub trait Float: Term {}

type Tile<T> = unsafe fn(&Strip<T>, usize, (*const u8, usize));
/// Tiles of one width, with their heights, from the tallest down to a single row.
pub(crate) type Tiles<T> = &'static [(usize, Tile<T>)];

/// Only those of [`Isa::current`] are handed out, so the processor can run them.
pub struct Routines<T: 'static> {
    pub lanes: usize,
    /// For each width in vectors: the tiles of each [`StripLayout`] but the last.
    pub(crate) tiles: &'static [[Tiles<T>; 3]],
    pub(crate) abreast: Tile<T>,
    pub pack: unsafe fn(Matrix<T>, *mut T, usize),
    pub columnwise: unsafe fn(&Strip<T>),
    pub(crate) dot: unsafe fn(&[T], *const T, usize) -> [T; 1],
    pub(crate) dots: unsafe fn(&[T], *const T, usize) -> [T; DOT_ROWS],
}

impl<T: Term> Routines<T> {
    /// The columns of the widest tile.
    pub fn panel_cols(&self) -> usize {
        self.tiles.len() * self.lanes
    }

    /// The terms in each step of a [`StripLayout::Narrow`] strip.
    pub fn piece_lanes(&self) -> usize {
        16 / size_of::<T>()
    }

    /// The vectors that hold `cols` elements.
    fn vectors(&self, cols: usize) -> usize {
        (cols + self.lanes - 1) >> self.lanes.trailing_zeros()
    }

    /// `cols`, rounded up to whole vectors.
    pub fn padded(&self, cols: usize) -> usize {
        self.vectors(cols) * self.lanes
    }

    /// Computes a strip of at most a panel's width.
    ///
    /// # Safety
    /// The strip has that form, all its addresses are valid, and nothing else uses its output.
    #[inline]
    pub unsafe fn multiply(&self, strip: &Strip<T>, form: StripLayout, upcoming: &mut Upcoming<T>) {
        let width = if form == StripLayout::Narrow { strip.cols * self.piece_lanes() } else { strip.cols };
        let mut first = 0;
        let by_form = &self.tiles[self.vectors(width) - 1];
        let tiles = if by_form[form as usize].is_empty() { StripLayout::General } else { form };
        for &(height, tile) in by_form[tiles as usize] {
            while first + height <= strip.a_rows.len() {
                let ahead = upcoming.take(strip.runs.len() * strip.run_len).unwrap_or((strip.c.cast(), 0));
                // SAFETY: the tile has the strip's width, its rows exist, and the caller vouches for the addresses.
                unsafe { tile(strip, first, ahead) };
                first += height;
            }
        }
    }

    /// Computes a single row against [`ABREAST`] whole panels: the strip's, the one at `second`, and so on. Such a row
    /// waits for memory, which is a third faster in several streams than in one.
    ///
    /// # Safety
    /// As for [`Routines::multiply`], for all the panels and their columns.
    pub(crate) unsafe fn multiply_abreast(&self, strip: &Strip<T>, second: *const T) {
        // SAFETY: as the caller promises.
        unsafe {
            let [a_rows, c_rows] = &[second.offset_from_unsigned(strip.b), strip.cols]
                .map(|stride| std::array::from_fn::<_, ABREAST, _>(|panel| panel * stride));
            let mut start = strip.start;
            if let Start::Bias(bias) = start {
                strip.c.copy_from_nonoverlapping(bias[..ABREAST * strip.cols].as_ptr(), ABREAST * strip.cols);
                start = Start::Output;
            }
            (self.abreast)(&Strip { a_rows, c_rows, start, ..*strip }, 0, (strip.c.cast(), 0));
        }
    }

    /// Copies `from` to rows that are `stride` apart, and fills each row's last vector with zeros.
    pub fn pack(&self, from: Matrix<T>, to: &mut [T], stride: usize) {
        from.assert_in_bounds();
        Matrix::row_major(to, from.rows, self.padded(from.cols), stride).assert_in_bounds();
        // SAFETY: both were just checked.
        unsafe { (self.pack)(from, to.as_mut_ptr(), stride) }
    }
}

/// `tiles` lists, for each width in vectors, the heights for each [`StripLayout`]. Where there are none for adjacent rows, the
/// general ones serve.
macro_rules! routines {
    ($(#[$features:meta])? $vector:ty, tiles: $($vectors:literal => [$($any:literal),*] [$($adjacent:literal),*] [$($narrow:literal),*]),*) => {{
        use $crate::routines::{ABREAST, DOT_ROWS, Routines};
        use $crate::vector::Vector;
        use $crate::{StripLayout, Matrix, Strip, tile};
        type T = <$vector as Vector>::Element;
        $(#[$features])?
        unsafe fn product<const ROWS: usize, const VECTORS: usize, const FORM: usize>(
            strip: &Strip<T>,
            first: usize,
            upcoming: (*const u8, usize),
        ) {
            // SAFETY: the contract is the callee's.
            unsafe { tile::product::<$vector, ROWS, VECTORS, FORM>(strip, first, upcoming) }
        }
        $(#[$features])?
        unsafe fn pack(from: Matrix<T>, to: *mut T, stride: usize) {
            // SAFETY: the contract is the callee's.
            unsafe { $crate::pack::pack::<$vector>(from, to, stride) }
        }
        $(#[$features])?
        unsafe fn columnwise(strip: &Strip<T>) {
            // SAFETY: the contract is the callee's.
            unsafe { tile::columnwise::<$vector>(strip) }
        }
        $(#[$features])?
        unsafe fn dots<const ROWS: usize>(x: &[T], rows: *const T, stride: usize) -> [T; ROWS] {
            // SAFETY: the contract is the callee's.
            unsafe { tile::dots::<$vector, ROWS>(x, rows, stride) }
        }
        static ROUTINES: Routines<T> = Routines {
            lanes: <$vector>::LANES,
            tiles: &[$([
                &[$(($any, product::<$any, $vectors, { StripLayout::General as usize }>)),*],
                &[$(($adjacent, product::<$adjacent, $vectors, { StripLayout::Adjacent as usize }>)),*],
                &[$(($narrow, product::<$narrow, $vectors, { StripLayout::Narrow as usize }>)),*],
            ]),*],
            abreast: product::<ABREAST, { [$($vectors),*].len() }, { StripLayout::Abreast as usize }>,
            pack,
            columnwise,
            dot: dots::<1>,
            dots: dots::<DOT_ROWS>,
        };
        &ROUTINES
    }};
}
pub(crate) use routines;

macro_rules! float {
    ($float:ty, $portable:ty, $avx2:ty, $avx512:ty) => {
        impl Float for $float {}

        impl Term for $float {
            fn rounded(value: f64) -> Self {
                value as Self
            }

            fn routines() -> &'static Routines<Self> {
                match Isa::current() {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 => routines!(#[target_feature(enable = "avx512f")] $avx512, tiles:
                        1 => [8, 4, 2, 1] [12, 8, 4, 2, 1] [8, 4, 2, 1],
                        2 => [8, 4, 2, 1] [12, 8, 4, 2, 1] [8, 4, 2, 1],
                        3 => [8, 4, 2, 1] [8, 4, 2, 1] [8, 4, 2, 1],
                        4 => [6, 4, 2, 1] [6, 4, 2, 1] [6, 4, 2, 1]),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 => routines!(#[target_feature(enable = "avx2,fma")] $avx2, tiles:
                        1 => [8, 4, 2, 1] [12, 4, 2, 1] [8, 4, 2, 1],
                        2 => [6, 4, 2, 1] [6, 4, 2, 1] [6, 4, 2, 1]),
                    _ => routines!($portable, tiles: 1 => [4, 1] [] [4, 1], 2 => [4, 1] [] [4, 1]),
                }
            }
        }
    };
}

float!(f32, [f32; 4], __m256, __m512);
float!(f64, [f64; 2], __m256d, __m512d);
