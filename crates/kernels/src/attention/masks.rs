//! What masks and dropout do to a strip of one head's scores.

use std::ops::Range;

use super::head::{Head, LONGEST_TILE};
use super::{Dropout, Heads, Mask};
use crate::rows::row_mut;
use pelton_simd::{Vector, for_lanes};

/// The rows of some queries, with a column for each of some keys.
pub struct Scores<'a> {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub data: &'a mut [f32],
    pub stride: usize,
}

impl<E, Keys> Head<'_, E, Keys> {
    /// Applies the masks to products of queries and keys. Returns the factor that still turns them into scores.
    #[inline(always)]
    pub fn apply_masks<V: Vector>(&self, mut products: Scores) -> f32 {
        let mut factor = self.scale;
        for mask in self.masks {
            match *mask {
                Mask::Added(addends) => self.add::<V>(&mut products, factor, addends),
                Mask::Selecting { visible, fill } => self.select(&mut products, factor, visible, fill),
                Mask::Band(_) => self.keep_band::<V>(&mut products, factor),
            }
            factor = 1.0;
        }
        factor
    }

    /// The keys within a query's band, which is all of them if there is none.
    #[inline(always)]
    pub fn band(&self, query: usize) -> Range<usize> {
        let Some(Mask::Band(bounds)) = self.masks.last() else { return 0..self.key.rows };
        let [first, end] = bounds.map(|bound| self.at(bound, query, 0)[0].clamp(0, self.key.rows as i64) as usize);
        first.min(end)..end
    }

    /// The shortest range with all keys that these queries see.
    pub fn hull(&self, queries: Range<usize>) -> Range<usize> {
        let bands = queries.map(|query| self.band(query).start..self.seen(query, &(0..self.band(query).end)));
        bands.filter(|band| !band.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
    }

    #[inline(always)]
    fn keep_band<V: Vector>(&self, scores: &mut Scores, factor: f32) {
        let keys = scores.keys.clone();
        for (place, query) in scores.queries.clone().enumerate() {
            let (band, row) = (self.band(query), &mut row_mut(scores.data, place, scores.stride)[..keys.len()]);
            let [first, end] = [band.start, band.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
            for_lanes!(V, 0..keys.len(), |at| at.store(row, at.load(row) * V::splat(factor)));
            row[..first].fill(f32::NEG_INFINITY);
            row[end..].fill(f32::NEG_INFINITY);
        }
    }

    /// Zeroes the gradients of the scores that a mask has replaced.
    #[inline(always)]
    pub fn stop_hidden_gradients(&self, mut grads: Scores) {
        for mask in self.masks {
            if let Mask::Selecting { visible, .. } = *mask {
                self.select(&mut grads, 1.0, visible, 0.0);
            }
        }
    }

    /// A mask's elements from a query and a key on.
    #[inline(always)]
    fn at<'m, T>(&self, mask: Heads<'m, T>, query: usize, key: usize) -> &'m [T] {
        let [batch_stride, head_stride, row_stride, col_stride] = mask.strides;
        &mask.data[self.item * batch_stride + self.head * head_stride + query * row_stride + key * col_stride..]
    }

    #[inline(always)]
    fn add<V: Vector>(&self, scores: &mut Scores, factor: f32, addends: Heads) {
        let (len, step) = (scores.keys.len(), addends.strides[3]);
        for (place, query) in scores.queries.clone().enumerate() {
            let terms = self.at(addends, query, scores.keys.start);
            let row = &mut row_mut(scores.data, place, scores.stride)[..len];
            if step == 1 {
                for_lanes!(V, 0..len, |at| at.store(row, at.load(row) * V::splat(factor) + at.load(terms)));
            } else {
                for (key, score) in row.iter_mut().enumerate() {
                    *score = *score * factor + terms[key * step];
                }
            }
        }
    }

    #[inline(always)]
    fn select(&self, scores: &mut Scores, factor: f32, visible: Heads<u8>, fill: f32) {
        let (len, step) = (scores.keys.len(), visible.strides[3]);
        for (place, query) in scores.queries.clone().enumerate() {
            let flags = self.at(visible, query, scores.keys.start);
            let row = &mut row_mut(scores.data, place, scores.stride)[..len];
            if step == 1 {
                for (score, &flag) in row.iter_mut().zip(&flags[..len]) {
                    *score = std::hint::select_unpredictable(flag != 0, *score * factor, fill);
                }
            } else {
                for (key, score) in row.iter_mut().enumerate() {
                    *score = if flags[key * step] != 0 { *score * factor } else { fill };
                }
            }
        }
    }

    /// What dropout multiplies a query's weights by. Each weight has its own place in the random stream, so the
    /// backward pass draws the same again, however it cuts its tiles.
    #[inline(always)]
    pub fn dropout_factors<'f>(
        &self,
        Dropout { stream, kept }: Dropout,
        (query, keys): (usize, &Range<usize>),
        room: &'f mut [f32; LONGEST_TILE],
    ) -> &'f [f32] {
        let (factors, row) = (&mut room[..keys.len()], (self.index * self.query.rows + query) as u64);
        stream.uniform_from(row.wrapping_mul(self.key.rows as u64).wrapping_add(keys.start as u64), factors);
        let gain = 1.0 / kept;
        for factor in &mut *factors {
            *factor = if *factor < kept { gain } else { 0.0 };
        }
        factors
    }
}

#[inline(always)]
pub fn multiply<V: Vector>(row: &mut [f32], factors: &[f32]) {
    for_lanes!(V, 0..factors.len(), |at| at.store(row, at.load(row) * at.load(factors)));
}
