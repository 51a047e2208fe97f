//! A kernel: the inner loops of a product, compiled for one format and one instruction set.
//!
//! `tile` and `pack` hold the loops, which are generic over an `arithmetic`. `kernel!` compiles them into a [`Kernel`],
//! which is a table of function pointers.

pub(crate) mod arithmetic;
pub(crate) mod hint;
pub(crate) mod pack;
pub(crate) mod tile;

use pelton_simd::Isa;

use crate::{Lhs, Matrix, Start, Strip, StripLayout, Sum, Term, Upcoming, WeightFormat};

/// The rows of a strip: a multiple of every vector's lanes, and of the height of every kernel's tallest tile.
pub(crate) const STRIP_ROWS: usize = 48;
/// How many dot products are computed side by side.
pub(crate) const DOT_ROWS: usize = 4;
/// How many panels a [`StripLayout::Abreast`] tile reads side by side.
pub(crate) const ABREAST: usize = 4;

/// Computes a tile, given its strip, its first row, and where and at what pace to prefetch.
type Tile<F> = unsafe fn(&Strip<F>, usize, (*const u8, usize));
/// The tiles of one width and layout, each with its height, from the tallest down to a single row.
pub(crate) type Tiles<F> = &'static [(usize, Tile<F>)];
/// Computes the dot products of a vector with `N` others, given the start of the first and the stride between them.
type Dots<F, const N: usize> = unsafe fn(&[Lhs<F>], *const F, usize) -> [Sum<F>; N];

/// The loops for a right factor of the format `F`. Only kernels that the processor can run are handed out.
pub struct Kernel<F: WeightFormat> {
    /// The instructions that it uses. No two kernels of one format have the same name.
    pub name: &'static str,
    pub isa: Isa,
    pub lanes: usize,
    /// Whether its sums are exact only while the right factor's integers lie within ±64.
    pub saturates: bool,
    /// Whether its strips can have a [`Strip::requantizer`].
    pub requantizes: bool,
    /// For each width in vectors, the tiles of each [`StripLayout`] but the last.
    pub(crate) tiles: &'static [[Tiles<F>; 3]],
    pub(crate) abreast: Tile<F>,
    /// [`Kernel::pack`] without its checks.
    pub pack: unsafe fn(Matrix<F>, *mut F::Decoded, usize),
    /// Computes a strip of a depthwise convolution.
    pub columnwise: unsafe fn(&Strip<F>),
    pub(crate) dot: Dots<F, 1>,
    pub(crate) dots: Dots<F, DOT_ROWS>,
}

impl<T: Term> Kernel<T> {
    /// Finds what [`Term::kernel`] then remembers.
    pub(crate) fn select() -> &'static Self {
        T::kernels().into_iter().rfind(|kernel| kernel.isa <= Isa::current()).expect("one kernel is portable")
    }

    /// The kernel with the same tile sizes that reads the format `F` as it is stored.
    #[inline]
    pub(crate) fn reading<F: WeightFormat<Decoded = T>>(&'static self) -> &'static Kernel<F> {
        F::direct(self).expect("a format without a direct kernel is packed and decoded by its own functions")
    }
}

impl<F: WeightFormat> Kernel<F> {
    /// The columns of the widest tile.
    pub fn panel_cols(&self) -> usize {
        self.tiles.len() * self.lanes
    }

    /// The terms in each step of a [`StripLayout::Narrow`] strip: as many as fill 128 bits.
    pub fn piece_lanes(&self) -> usize {
        16 / size_of::<F::Decoded>()
    }

    /// Whether it can compute [`StripLayout::Narrow`] strips.
    pub fn has_narrow_tiles(&self) -> bool {
        !self.tiles[0][StripLayout::Narrow as usize].is_empty()
    }

    /// How many vectors hold `cols` elements.
    fn vectors(&self, cols: usize) -> usize {
        (cols + self.lanes - 1) >> self.lanes.trailing_zeros()
    }

    /// Rounds `cols` up to whole vectors.
    pub fn padded(&self, cols: usize) -> usize {
        self.vectors(cols) * self.lanes
    }

    /// Computes a strip of at most a panel's width, by the tallest tiles that fit.
    ///
    /// # Safety
    /// The strip has that layout, all its addresses are valid, and nothing else uses its output.
    #[inline]
    pub unsafe fn multiply_strip(&self, strip: &Strip<F>, layout: StripLayout, upcoming: &mut Upcoming) {
        let width = if layout == StripLayout::Narrow { strip.cols * self.piece_lanes() } else { strip.cols };
        let mut first = 0;
        let by_layout = &self.tiles[self.vectors(width) - 1];
        let layout = if by_layout[layout as usize].is_empty() { StripLayout::General } else { layout };
        for &(height, tile) in by_layout[layout as usize] {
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
    /// As for [`Kernel::multiply_strip`], for all the panels and their columns.
    pub(crate) unsafe fn multiply_abreast(&self, strip: &Strip<F>, second: *const F) {
        // SAFETY: the caller makes the same promise.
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

    /// Copies `from` to rows that are `stride` apart, decodes it on the way, and fills each row's last vector with zeros.
    pub fn pack(&self, from: Matrix<F>, to: &mut [F::Decoded], stride: usize) {
        from.assert_in_bounds();
        Matrix::row_major(to, from.rows, self.padded(from.cols), stride).assert_in_bounds();
        // SAFETY: both matrices were just checked.
        unsafe { (self.pack)(from, to.as_mut_ptr(), stride) }
    }
}

/// `kernel!(name, isa, ["target features"], arithmetic, tiles!(...))` is a constant [`Kernel`].
macro_rules! kernel {
    ($name:expr, $isa:expr, [$($features:literal)?], $arithmetic:ty, $tiles:expr) => {{
        use $crate::kernel::arithmetic::Arithmetic;
        use $crate::kernel::{ABREAST, DOT_ROWS, Tiles, tile};
        use $crate::{Lhs, Matrix, Strip, StripLayout, Sum};
        type A = $arithmetic;
        type F = <A as Arithmetic>::Rhs;
        $(#[target_feature(enable = $features)])?
        unsafe fn product<const ROWS: usize, const VECTORS: usize, const LAYOUT: usize>(
            strip: &Strip<F>,
            first: usize,
            upcoming: (*const u8, usize),
        ) {
            // SAFETY: the caller makes the promises that the loop needs.
            unsafe { tile::product::<A, ROWS, VECTORS, LAYOUT>(strip, first, upcoming) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn pack(from: Matrix<F>, to: *mut <F as $crate::WeightFormat>::Decoded, stride: usize) {
            // SAFETY: as above.
            unsafe { $crate::kernel::pack::pack::<A>(from, to.cast(), stride) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn columnwise(strip: &Strip<F>) {
            // SAFETY: as above.
            unsafe { tile::columnwise::<A>(strip) }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn dots<const ROWS: usize>(x: &[Lhs<F>], rows: *const F, stride: usize) -> [Sum<F>; ROWS] {
            // SAFETY: as above.
            unsafe { tile::dots::<A, ROWS>(x, rows, stride) }
        }
        const TILES: &[[Tiles<F>; 3]] = $tiles;
        $crate::Kernel::<F> {
            name: $name,
            isa: $isa,
            lanes: <<A as Arithmetic>::Register as pelton_simd::Register>::LANES,
            saturates: false,
            requantizes: A::REQUANTIZES,
            tiles: TILES,
            abreast: product::<ABREAST, { TILES.len() }, { StripLayout::Abreast as usize }>,
            pack,
            columnwise,
            dot: dots::<1>,
            dots: dots::<DOT_ROWS>,
        }
    }};
}

/// Lists the tiles of a `kernel!`: for each width in vectors, the heights for the general, the adjacent and the narrow
/// [`StripLayout`]. The general tiles also serve adjacent rows that have none, and are all that a converting kernel gets.
macro_rules! tiles {
    ($($vectors:literal => $general:tt $adjacent:tt $narrow:tt),*) => {
        &[$([
            tiles!(General, $vectors, $general),
            if A::CONVERTS { &[] } else { tiles!(Adjacent, $vectors, $adjacent) },
            if A::CONVERTS { &[] } else { tiles!(Narrow, $vectors, $narrow) },
        ]),*]
    };
    ($layout:ident, $vectors:literal, [$($rows:literal),*]) => {
        &[$(($rows, product::<$rows, $vectors, { StripLayout::$layout as usize }>)),*]
    };
}
pub(crate) use {kernel, tiles};
