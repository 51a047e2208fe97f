//! The tiles that cover a batch of images, and the moves between images and the points' matrices.

use std::ops::Range;

use super::bounds::Measure;
use super::transforms::Transform;
use crate::conv::Geometry;
use crate::conv::sweep::for_each_run;
use crate::conv::window::Region;
use pelton_gemm::spans;
use pelton_simd::{MOST_LANES, dispatch};

const MOST_PLACES: usize = 36;
/// The most channels that are moved at a time.
const STRIPE: usize = 512;
static ZEROS: [f32; STRIPE] = [0.0; STRIPE];

/// A dense batch of channels-last images.
#[derive(Clone, Copy)]
pub(super) struct Images {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// How far above and to the left of a tile its part of these images begins.
    pub margins: [isize; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub source: Images,
    pub target: Images,
    pub side: usize,
    batch: usize,
    down: usize,
    across: usize,
}

/// A matrix for each point, with a row for each tile. The rows of one tile lie side by side.
#[derive(Clone, Copy)]
pub(super) struct Points {
    pub point_stride: usize,
    pub tile_stride: usize,
}

impl Points {
    pub fn new(points: usize, channels: usize) -> Self {
        let point_stride = channels.next_multiple_of(MOST_LANES);
        // An odd number of cache lines spreads a column over all sets.
        Self { point_stride, tile_stride: ((points * point_stride / MOST_LANES) | 1) * MOST_LANES }
    }
}

impl Tiles {
    pub fn new(geometry: &Geometry, is_backward: bool, side: usize) -> Self {
        let [_, rows, cols] = geometry.axes;
        let input = Images { height: rows.input, width: cols.input, channels: geometry.group_inputs, margins: [0; 2] };
        let output = Images { height: rows.output, width: cols.output, channels: geometry.group_outputs, ..input };
        let padding = [rows.padding as isize, cols.padding as isize];
        let (source, target) = match is_backward {
            false => (Images { margins: padding, ..input }, output),
            true => (Images { margins: padding.map(|padding| 2 - padding), ..output }, input),
        };
        let (down, across) = (target.height.div_ceil(side), target.width.div_ceil(side));
        Self { source, target, side, batch: geometry.batch, down, across }
    }

    pub fn count(&self) -> usize {
        self.batch * self.down * self.across
    }

    pub fn points(&self) -> usize {
        (self.side + 2).pow(2)
    }

    /// The image, the first row and the first column of each of some tiles.
    #[inline(always)]
    fn corners(&self, tiles: Range<usize>) -> impl Iterator<Item = [usize; 3]> {
        let (band, side) = (tiles.start / self.across, self.side);
        let mut next = [band / self.down, band % self.down * side, tiles.start % self.across * side];
        tiles.map(move |_| {
            let corner @ [image, row, col] = next;
            next = match (col + side < self.target.width, row + side < self.target.height) {
                (true, _) => [image, row, col + side],
                (false, true) => [image, row + side, 0],
                (false, false) => [image + 1, 0, 0],
            };
            corner
        })
    }

    /// The rows and columns of the target from a corner on, up to a tile's height and `count` tiles' width.
    #[inline(always)]
    fn inside(&self, [_, top, left]: [usize; 3], count: usize) -> [usize; 2] {
        [self.side.min(self.target.height - top), (count * self.side).min(self.target.width - left)]
    }

    /// The positions of some tiles, as one region for each row of tiles.
    pub fn regions(&self, mut tiles: Range<usize>) -> impl Iterator<Item = Region> {
        std::iter::from_fn(move || {
            let corner @ [image, top, left] = self.corners(tiles.clone()).next()?;
            let count = (self.across - tiles.start % self.across).min(tiles.len());
            let [rows, cols] = self.inside(corner, count);
            tiles.start += count;
            Some(Region { first: [image, 0, top, left], sizes: [1, 1, rows, cols] })
        })
    }

    /// Calls `visit` with runs of the target's positions that together are those of the tiles.
    pub fn for_each_run(&self, tiles: Range<usize>, visit: impl FnMut(Range<usize>)) {
        let Images { height, width, .. } = self.target;
        let rows_of = |Region { first: [image, _, top, left], sizes: [.., rows, cols] }| {
            (top..top + rows).map(move |row| (image * height + row) * width + left).map(move |at| at..at + cols)
        };
        for_each_run(self.regions(tiles).flat_map(rows_of), visit);
    }

    /// Roughly the part of `data` under some tiles, if they exist.
    pub fn under<'a>(&self, images: Images, data: &'a [f32], tiles: Range<usize>) -> &'a [f32] {
        let start = |tile: usize| {
            let band = tile.min(self.count()).div_ceil(self.across);
            let row = band / self.down * images.height + (band % self.down * self.side).min(images.height);
            row * images.width * images.channels
        };
        &data[start(tiles.start)..start(tiles.end)]
    }

    /// Transforms some channels of what lies under some tiles. Their measures follow their points.
    pub fn gather<T: Transform, M: Measure>(
        &self,
        (images, data): (Images, &[f32]),
        tiles: Range<usize>,
        channels: Range<usize>,
        (points, out): (Points, &mut [f32]),
    ) {
        assert!(tiles.end <= self.count() && data.len() == self.batch * images.height * images.width * images.channels);
        assert!(channels.end <= images.channels && channels.len() <= points.point_stride);
        assert!((T::OUTPUTS.pow(2) + M::OUTPUTS) * points.point_stride <= points.tile_stride);
        let out = &mut out[..tiles.len() * points.tile_stride];
        dispatch!(|V| for (corner, out) in self.corners(tiles).zip(out.chunks_exact_mut(points.tile_stride)) {
            let inside = self.inside(corner, 1);
            for stripe in spans(channels.clone(), STRIPE) {
                let places = images.places(corner, T::INPUTS, data[stripe.start..].as_ptr(), ZEROS.as_ptr());
                let out = out[stripe.start - channels.start..].as_mut_ptr();
                for lanes in spans(0..stripe.len(), V::LANES) {
                    // SAFETY: each place has the stripe's channels, and each point has room for them in whole vectors.
                    T::square::<V>(
                        #[inline(always)]
                        |place| unsafe { V::read(places[place].add(lanes.start), lanes.len()) },
                        #[inline(always)]
                        |point, value| unsafe {
                            value.write(out.add(point * points.point_stride + lanes.start), V::LANES)
                        },
                    );
                    // SAFETY: the same holds for the measures.
                    M::square::<V>(
                        #[inline(always)]
                        |place| unsafe { V::read(places[place].add(lanes.start), lanes.len()) },
                        inside,
                        #[inline(always)]
                        |measure, value| unsafe {
                            let point = T::OUTPUTS.pow(2) + measure;
                            value.write(out.add(point * points.point_stride + lanes.start), V::LANES)
                        },
                    );
                }
            }
        });
    }

    /// Transforms the points' values into some channels of some tiles of the target.
    ///
    /// # Safety
    /// `target` points to the whole target, and nothing else uses that part of it.
    pub unsafe fn scatter<T: Transform>(
        &self,
        (points, values): (Points, &[f32]),
        tiles: Range<usize>,
        channels: Range<usize>,
        target: *mut f32,
    ) {
        assert!(tiles.end <= self.count() && channels.end <= self.target.channels);
        assert!(channels.len() <= points.point_stride.min(STRIPE));
        assert!(T::INPUTS.pow(2) * points.point_stride <= points.tile_stride);
        let (values, mut beyond) = (&values[..tiles.len() * points.tile_stride], [0f32; STRIPE]);
        let (start, beyond) = (target.wrapping_add(channels.start), beyond.as_mut_ptr());
        dispatch!(|V| for (corner, values) in self.corners(tiles).zip(values.chunks_exact(points.tile_stride)) {
            let places = self.target.places(corner, T::OUTPUTS, start, beyond);
            for lanes in spans(0..channels.len(), V::LANES) {
                let values = values[lanes.start..].as_ptr();
                // SAFETY: each point has the channels, and so has each place, which the caller lends.
                T::square::<V>(
                    #[inline(always)]
                    |point| unsafe { V::read(values.add(point * points.point_stride), lanes.len()) },
                    #[inline(always)]
                    |place, value| unsafe { value.write(places[place].add(lanes.start).cast_mut(), lanes.len()) },
                );
            }
        });
    }
}

impl Images {
    /// The address of each position of a square at a tile, or `outside` where that is not in the image.
    #[inline(always)]
    fn places(
        self,
        [image, top, left]: [usize; 3],
        side: usize,
        start: *const f32,
        outside: *const f32,
    ) -> [*const f32; MOST_PLACES] {
        let (top, left) = (top.wrapping_sub(self.margins[0] as usize), left.wrapping_sub(self.margins[1] as usize));
        let mut places = [outside; MOST_PLACES];
        for down in 0..side {
            let row = top.wrapping_add(down);
            let (first, width) =
                if row < self.height { ((image * self.height + row) * self.width, self.width) } else { (0, 0) };
            for across in 0..side {
                let col = left.wrapping_add(across);
                let inside = start.wrapping_add(first.wrapping_add(col).wrapping_mul(self.channels));
                places[down * side + across] = std::hint::select_unpredictable(col < width, inside, outside);
            }
        }
        places
    }
}
