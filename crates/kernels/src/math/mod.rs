//! Transcendental functions over runs of `f32`, on the calling thread.
//!
//! Each stated error is the worst over all instruction sets, in units in the last place (ULPs) of the exact result.
//! NaN, infinities, signed zeros and subnormals behave as in C.

pub(crate) mod lanes;
pub mod wide;

/// Defines public functions over runs, each from a function of vectors.
macro_rules! over_runs {
    ($($(#[$doc:meta])* fn $name:ident($($input:ident),+) = $function:path;)*) => {$(
        $(#[$doc])*
        ///
        /// # Safety
        /// Each pointer is valid for `len` numbers. `out` is either the very same run as an input, or apart from it.
        pub unsafe fn $name($($input: *const f32,)+ out: *mut f32, len: usize) {
            #[inline(always)]
            unsafe fn run<V: pelton_simd::Vector>($($input: *const f32,)+ out: *mut f32, len: usize) {
                use pelton_simd::{Four, Lanes, for_lanes};
                // SAFETY: the lanes lie within `len`, and are read before they are written.
                unsafe {
                    for at in Lanes::<Four<V>>::whole(0..len) {
                        at.write(out, $function($(at.read($input)),+));
                    }
                    for_lanes!(V, len - len % (4 * V::LANES)..len, |at| at.write(out, $function($(at.read($input)),+)));
                }
            }
            // SAFETY: the caller's promise is passed on.
            pelton_simd::dispatch!(|V| unsafe { run::<V>($($input,)+ out, len) })
        }
    )*};
}
pub(crate) use over_runs;

over_runs! {
    /// `e^x`, within 1.5 ULPs.
    fn exp(x) = lanes::exp;
    /// `e^x - 1`, within 2 ULPs.
    fn expm1(x) = lanes::expm1;
    /// The natural logarithm, within 1.5 ULPs.
    fn log(x) = lanes::log;
    /// `log(1 + x)`, within 1.5 ULPs.
    fn log1p(x) = lanes::log1p;
    /// The hyperbolic tangent, within 1.5 ULPs.
    fn tanh(x) = lanes::tanh;
    /// The error function, within 1.5 ULPs.
    fn erf(x) = lanes::erf;
    /// The sine, within 3 ULPs for arguments of any size.
    fn sin(x) = lanes::sin;
    /// The cosine, within 3 ULPs for arguments of any size.
    fn cos(x) = lanes::cos;
}
