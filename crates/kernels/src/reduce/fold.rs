//! The ways to fold many elements into one, and the loops that do so on one thread.

use crate::number::Number;
use pelton_simd::vectorized;

/// A number, with the type in which its sums and products are kept.
pub trait Element: Number {
    type Wide: Number;

    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

macro_rules! elements {
    ($($element:ty => $wide:ty),+) => {$(
        impl Element for $element {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                self.into()
            }

            #[inline(always)]
            fn narrow(wide: $wide) -> Self {
                wide as Self
            }
        }
    )+};
}

elements!(f32 => f64, f64 => f64, i8 => i8, i16 => i16, i32 => i32, i64 => i64);
elements!(u8 => u8, u16 => u16, u32 => u32, u64 => u64);

/// [`vectorized`] for 32-bit types. Other types get one portable build, to keep the code small.
#[inline(always)]
pub(crate) fn tuned<T: Element, R>(work: impl FnOnce() -> R) -> R {
    if size_of::<T>() == 4 { vectorized(work) } else { work() }
}

pub trait Fold<T: Element> {
    type Total: Number;
    const IDENTITY: Self::Total;

    fn start(element: T) -> Self::Total;
    fn combine(earlier: Self::Total, later: Self::Total) -> Self::Total;
    fn finish(total: Self::Total) -> T;
}

macro_rules! folds {
    ($($name:ident: $total:ty, $identity:ident, $combine:ident, $start:expr, $finish:expr;)+) => {$(
        pub struct $name;

        impl<T: Element> Fold<T> for $name {
            type Total = $total;
            const IDENTITY: $total = <$total>::$identity;

            #[inline(always)]
            fn start(element: T) -> $total {
                $start(element)
            }

            #[inline(always)]
            fn combine(earlier: $total, later: $total) -> $total {
                earlier.$combine(later)
            }

            #[inline(always)]
            fn finish(total: $total) -> T {
                $finish(total)
            }
        }
    )+};
}

folds! {
    Sum: T::Wide, ZERO, plus, T::widen, T::narrow;
    Prod: T::Wide, ONE, times, T::widen, T::narrow;
    Max: T, LOWEST, larger, std::convert::identity, std::convert::identity;
    Min: T, HIGHEST, smaller, std::convert::identity, std::convert::identity;
}

/// Folds `len` elements that lie `stride` apart.
#[inline(always)]
pub(super) fn fold_run<T: Element, F: Fold<T>>(x: &[T], len: usize, stride: usize) -> F::Total {
    let mut total = F::IDENTITY;
    if stride != 1 || len < 8 {
        for at in 0..len {
            total = F::combine(total, F::start(x[at * stride]));
        }
        return total;
    }
    // Many independent totals hide the latency of combining. Their number is the same on every instruction set.
    let (wide, rest) = x[..len].as_chunks::<32>();
    let (narrow, rest) = rest.as_chunks::<8>();
    let mut few = [F::IDENTITY; 8];
    if !wide.is_empty() {
        let mut many = [F::IDENTITY; 32];
        for chunk in wide {
            absorb::<T, F>(&mut many, chunk);
        }
        for part in many.as_chunks::<8>().0 {
            merge::<T, F>(&mut few, part);
        }
    }
    for chunk in narrow {
        absorb::<T, F>(&mut few, chunk);
    }
    for &element in rest {
        total = F::combine(total, F::start(element));
    }
    let [a, b, c, d] = [0, 1, 2, 3].map(|lane| F::combine(few[lane], few[lane + 4]));
    F::combine(total, F::combine(F::combine(a, c), F::combine(b, d)))
}

/// Folds rows into `totals`, column by column. The strides are those of rows and of columns.
#[inline(always)]
pub(super) fn fold_rows<T: Element, F: Fold<T>>(totals: &mut [F::Total], x: &[T], rows: usize, strides: [usize; 2]) {
    let width = totals.len();
    if strides[1] != 1 {
        for row in 0..rows {
            for (column, total) in totals.iter_mut().enumerate() {
                *total = F::combine(*total, F::start(x[row * strides[0] + column * strides[1]]));
            }
        }
        return;
    }
    let row = |row: usize| &x[row * strides[0]..][..width];
    for first in (0..rows / 4).map(|group| group * 4) {
        let (a, b, c, d) = (row(first), row(first + 1), row(first + 2), row(first + 3));
        for at in 0..width {
            let (upper, lower) =
                (F::combine(F::start(a[at]), F::start(b[at])), F::combine(F::start(c[at]), F::start(d[at])));
            totals[at] = F::combine(totals[at], F::combine(upper, lower));
        }
    }
    for last in rows / 4 * 4..rows {
        absorb::<T, F>(totals, row(last));
    }
}

#[inline(always)]
fn absorb<T: Element, F: Fold<T>>(totals: &mut [F::Total], elements: &[T]) {
    for (total, &element) in totals.iter_mut().zip(elements) {
        *total = F::combine(*total, F::start(element));
    }
}

#[inline(always)]
pub(super) fn merge<T: Element, F: Fold<T>>(totals: &mut [F::Total], others: &[F::Total]) {
    for (total, &other) in totals.iter_mut().zip(others) {
        *total = F::combine(*total, other);
    }
}
