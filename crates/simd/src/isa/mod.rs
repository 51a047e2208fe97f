//! The instruction sets, and the choice among them, which is made once at run time.
//!
//! A new instruction set needs a file beside this one, and here a variant of [`Isa`] and an arm in `match_isa!`.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod portable;

use std::sync::OnceLock;

/// An instruction set. Of those that one processor runs, the later is the faster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    Portable,
    Avx2,
    Avx512,
}

impl Isa {
    const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// The instruction sets that this processor runs, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|isa| isa.is_available())
    }

    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            match self {
                Self::Portable => true,
                Self::Avx2 => avx2,
                Self::Avx512 => avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            self == Self::Portable
        }
    }

    /// The instruction set that `PELTON_ISA` names, or else the fastest. The error says why the variable cannot be
    /// followed.
    pub fn requested() -> Result<Self, String> {
        let Some(name) = std::env::var_os("PELTON_ISA").filter(|name| !name.is_empty()) else {
            return Ok(Self::available().max().unwrap_or(Self::Portable));
        };
        Self::available().find(|isa| name.eq_ignore_ascii_case(isa.name())).ok_or_else(|| {
            let names: Vec<_> = Self::available().map(Self::name).collect();
            format!("PELTON_ISA is {name:?}, but this processor runs only: {}", names.join(", "))
        })
    }

    /// The instruction set in use. The CPU provider refuses to start if [`Isa::requested`] fails.
    #[inline]
    pub fn current() -> Self {
        static CURRENT: OnceLock<Isa> = OnceLock::new();
        *CURRENT.get_or_init(|| Self::requested().unwrap_or(Self::Portable))
    }
}

/// `match_isa!(isa, then, rest...)` evaluates `then!(file ["target features"] rest...)` for an [`Isa`], where `file` is
/// that instruction set's module. So `then!` is compiled once for each instruction set.
#[macro_export]
macro_rules! match_isa {
    ($isa:expr, $($then:ident)::+, $($rest:tt)*) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512 => $($then)::+!(avx512 ["avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"] $($rest)*),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2 => $($then)::+!(avx2 ["avx2,fma,f16c"] $($rest)*),
            _ => $($then)::+!(portable [] $($rest)*),
        }
    };
}

/// `dispatch!(|V| kernel::<V>(...))` evaluates the expression with the current instruction set, and with `V` as its
/// [`Vector`](crate::Vector).
#[macro_export]
macro_rules! dispatch {
    (|$vector:ident| $body:expr) => {
        $crate::match_isa!($crate::Isa::current(), $crate::dispatch, $vector, $body)
    };
    ($isa:ident [$($features:literal)?] $vector:ident, $body:expr) => {{
        #[allow(unused_imports)]
        use $crate::{MulAdd as _, Register as _, Vector as _};
        #[allow(dead_code)]
        type $vector = $crate::isa::$isa::Floats;
        // The function is defined at each use, so that a profile names the kernel that it belongs to.
        $(#[target_feature(enable = $features)])?
        unsafe fn $isa<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        let work = $crate::isa::once(
            #[inline(always)]
            || $body,
        );
        // SAFETY: the current instruction set is one that the processor has.
        unsafe { $isa(work) }
    }};
}

/// Makes a closure `FnOnce` and no more. Any other closure is called through a shim, which need not be inlined.
#[inline(always)]
pub fn once<R, F: FnOnce() -> R>(work: F) -> F {
    work
}

/// Runs plain Rust with the current instruction set, so that the compiler vectorizes its loops for that set.
///
/// The closure must be marked `#[inline(always)]`, and so must any large function that it calls.
///
/// ```
/// let mut values = [1.0f32; 100];
/// pelton_simd::vectorized(
///     #[inline(always)]
///     || values.iter_mut().for_each(|value| *value *= 2.0),
/// );
/// assert_eq!(values, [2.0; 100]);
/// ```
#[inline]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    crate::dispatch!(|V| work())
}

/// Defines inlined methods whose bodies consist of intrinsics. After the word `unsafe`, the methods are unsafe too.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: this type is in use only where its instructions exist; see `traits`.
            unsafe { $body }
        }
    )*};
    (unsafe $(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: as above, and the caller vouches for the lanes in memory, beyond which nothing is touched.
            unsafe { $body }
        }
    )*};
}
pub(crate) use intrinsics;

/// Implements `Vector::tied` for the `Floats` in scope.
#[cfg(target_arch = "x86_64")]
macro_rules! tied {
    ($feature:literal, $register:ident) => {
        #[inline(always)]
        fn tied(self, other: Self) -> (Self, Self) {
            #[inline]
            #[target_feature(enable = $feature)]
            unsafe fn tie(mut a: Floats, mut b: Floats) -> (Floats, Floats) {
                // SAFETY: the assembly is empty.
                unsafe {
                    std::arch::asm!("/* {} {} */", inout($register) a.0, inout($register) b.0, options(pure, nomem, nostack, preserves_flags));
                }
                (a, b)
            }
            // SAFETY: this type is in use only where its instructions exist; see `traits`.
            unsafe { tie(self, other) }
        }
    };
}

/// Implements operators for a register, each by one intrinsic.
#[cfg(target_arch = "x86_64")]
macro_rules! operators {
    ($register:ty: $($operator:ident::$method:ident = $intrinsic:ident),* $(,)?) => {$(
        impl std::ops::$operator for $register {
            type Output = Self;
            super::intrinsics! {
                fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) }
            }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use {operators, tied};
