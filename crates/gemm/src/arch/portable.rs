//! The dot-product kernels that run on any processor. They compute each lane by its format's [`Term::product`].

use std::marker::PhantomData;
use std::mem::transmute_copy;

use pelton_simd::isa::portable::{Floats, ISA};
use pelton_simd::{Ints, Shuffle};

use super::DotKernels;
use crate::Term;
use crate::formats::{Group, Pair};
use crate::kernel::arithmetic::Arithmetic;
use crate::kernel::{kernel, tiles};
use crate::quantized::integers::{ByteDot, quantized_kernel};

pub(super) fn kernels() -> DotKernels {
    let pairs = &const { kernel!("portable", ISA, [], Lanewise<Floats, Pair>, tiles!(1 => [4, 1] [] [])) };
    let int8 = &const {
        kernel!("portable", ISA, [], Lanewise<Ints<Floats>, Group<i8, 4>>, tiles!(1 => [4, 1] [] [], 2 => [4, 1] [] []))
    };
    let int16 = &const { kernel!("portable", ISA, [], Lanewise<Ints<Floats>, Group<i16, 2>>, tiles!(1 => [1] [] [])) };
    let quantized = &const { quantized_kernel!("portable", ISA, [], 2, Bytewise, Bytewise) };
    DotKernels { pairs: vec![pairs], int8: vec![int8], int16: vec![int16], quantized: vec![quantized] }
}

/// The arithmetic of the term `T` in a register `V` of four lanes.
struct Lanewise<V, T>(PhantomData<(V, T)>);

impl<T: Term, V: Shuffle<Element = T::Sum>> Arithmetic for Lanewise<V, T> {
    type Rhs = T;
    type Register = V;

    #[inline(always)]
    unsafe fn mul_add(a: V, b: V, sums: V) -> V {
        // SAFETY: the registers and the arrays all consist of four lanes of one size, for which any bits are valid.
        unsafe {
            let (a, b, sums): ([T::Lhs; 4], [T; 4], [T::Sum; 4]) =
                (transmute_copy(&a), transmute_copy(&b), transmute_copy(&sums));
            transmute_copy(&std::array::from_fn::<_, 4, _>(|lane| T::product(a[lane], b[lane]) + sums[lane]))
        }
    }
}

struct Bytewise;

impl ByteDot for Bytewise {
    type Vector = Floats;

    #[inline(always)]
    unsafe fn add(sums: Floats, codes: Floats, bytes: Floats) -> Floats {
        // SAFETY: as above.
        unsafe {
            let [sums, codes, bytes] = [sums, codes, bytes].map(|vector| transmute_copy(&vector));
            transmute_copy(&Lanewise::<Ints<Floats>, Group<i8, 4>>::mul_add(codes, bytes, sums))
        }
    }
}
