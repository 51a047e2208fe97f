//! Between the host's elements and the device's, where each takes at least a 32-bit word.

use std::borrow::Cow;

use half::{bf16, f16};
use pelton_ir::DType;

pub fn widen(dtype: DType, elements: &[u8]) -> Cow<'_, [u8]> {
    fn each<const N: usize>(elements: &[u8], widen: impl Fn([u8; N]) -> u32) -> Cow<'_, [u8]> {
        elements.as_chunks().0.iter().flat_map(|&element| widen(element).to_ne_bytes()).collect()
    }
    match dtype {
        DType::Bool => each(elements, |[byte]| u32::from(byte != 0)),
        DType::U8 => each(elements, |[byte]| byte.into()),
        DType::I8 => each(elements, |bytes| i8::from_ne_bytes(bytes) as u32),
        DType::U16 => each(elements, |bytes| u16::from_ne_bytes(bytes).into()),
        DType::I16 => each(elements, |bytes| i16::from_ne_bytes(bytes) as u32),
        DType::F16 => each(elements, |bytes| f16::from_ne_bytes(bytes).to_f32().to_bits()),
        DType::BF16 => each(elements, |bytes| bf16::from_ne_bytes(bytes).to_f32().to_bits()),
        DType::I32 | DType::U32 | DType::F32 | DType::I64 | DType::U64 | DType::F64 => Cow::Borrowed(elements),
    }
}

pub fn narrow(dtype: DType, words: &[u8], elements: &mut [u8]) {
    fn each<const N: usize>(words: &[u8], elements: &mut [u8], narrow: impl Fn(u32) -> [u8; N]) {
        let pairs = elements.as_chunks_mut().0.iter_mut().zip(words.as_chunks().0);
        pairs.for_each(|(element, &word)| *element = narrow(u32::from_ne_bytes(word)));
    }
    match dtype {
        DType::Bool | DType::U8 | DType::I8 => each(words, elements, |word| [word as u8]),
        DType::U16 | DType::I16 => each(words, elements, |word| (word as u16).to_ne_bytes()),
        DType::F16 => each(words, elements, |word| f16::from_f32(f32::from_bits(word)).to_ne_bytes()),
        DType::BF16 => each(words, elements, |word| bf16::from_f32(f32::from_bits(word)).to_ne_bytes()),
        DType::I32 | DType::U32 | DType::F32 | DType::I64 | DType::U64 | DType::F64 => elements.copy_from_slice(words),
    }
}
