//! Folds the float32 tiles of a fused loop, as they are computed, into float64 totals.

use std::marker::PhantomData;

use super::fold::{Fold, fold_rows, fold_run, merge};
use pelton_simd::vectorized;

/// A fold chosen at run time.
#[derive(Clone, Copy)]
pub struct TileFold {
    pub(crate) identity: f64,
    /// Takes the totals from the tile's first on, the tile, its rows and columns, and the totals' strides along both.
    pub(crate) absorb: Absorb,
    pub(crate) merge: fn(&mut [f64], &[f64]),
}

type Absorb = fn(&mut [f64], &[f32], [usize; 2], [usize; 2]);

impl TileFold {
    pub fn of<F: Fold<f64, Total = f64> + Fold<f32, Total: Into<f64>>>() -> Self {
        Self { identity: Wide::<F>::IDENTITY, absorb: absorb::<F>, merge: merge::<f64, F> }
    }
}

/// Maxima and minima are exact in float64 too, so one type of total serves all folds.
struct Wide<F>(PhantomData<F>);

impl<F: Fold<f64, Total = f64>> Fold<f32> for Wide<F> {
    type Total = f64;
    const IDENTITY: f64 = F::IDENTITY;

    #[inline(always)]
    fn start(element: f32) -> f64 {
        element.into()
    }

    #[inline(always)]
    fn combine(earlier: f64, later: f64) -> f64 {
        F::combine(earlier, later)
    }

    #[inline(always)]
    fn finish(total: f64) -> f32 {
        total as f32
    }
}

/// The totals are dense in the loop's order, so the innermost stride that is not 0 is 1.
fn absorb<F>(totals: &mut [f64], x: &[f32], [rows, columns]: [usize; 2], strides: [usize; 2])
where
    F: Fold<f64, Total = f64> + Fold<f32, Total: Into<f64>>,
{
    vectorized(
        #[inline(always)]
        || match strides {
            [down, 0] => {
                for (total, run) in totals.iter_mut().zip(x.chunks_exact(if down == 0 { x.len() } else { columns })) {
                    *total = Wide::<F>::combine(*total, fold_run::<f32, F>(run, run.len(), 1).into());
                }
            }
            [0, _] => fold_rows::<f32, Wide<F>>(&mut totals[..columns], x, rows, [columns, 1]),
            [down, _] => {
                for (row, x) in x.chunks_exact(columns).enumerate() {
                    fold_rows::<f32, Wide<F>>(&mut totals[row * down..][..columns], x, 1, [columns, 1]);
                }
            }
        },
    );
}
