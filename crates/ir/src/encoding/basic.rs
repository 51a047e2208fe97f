//! Numbers, texts and sequences, and the types that are made of them and checked.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Decode, Encode, Reader, unknown};
use crate::{
    Axes, Convolution, DType, Literal, MOST_DIMENSIONS, Pooling, Result, Scalar, Shape, Size, Sliding, Span, Symbol,
    TensorType, Window, bail, encode_enums, encode_structs, ensure, error,
};

encode_structs! {
    Span { start, step, len }
    Sliding { stride, dilation, pad_before, pad_after }
    Convolution { axes, groups }
    Pooling { axes, kernel }
}

encode_enums! {
    Scalar "kind of number" {
        "bool" Bool(value),
        "int" Int(value),
        "float" Float(value),
        "size" Size(value),
    }
}

impl Encode for i128 {
    fn write(&self, out: &mut Vec<u8>) {
        let mut rest = ((self << 1) ^ (self >> 127)) as u128;
        while rest >= 0x80 {
            out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        out.push(rest as u8);
    }
}

impl Decode for i128 {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let mut bits = 0;
        for shift in (0..u128::BITS).step_by(7) {
            let [byte] = reader.array()?;
            let digit = u128::from(byte & 0x7f);
            ensure!(digit.leading_zeros() >= shift, Value, "a number has more than 128 bits");
            bits |= digit << shift;
            if byte < 0x80 {
                return Ok((bits >> 1) as i128 ^ -((bits & 1) as i128));
            }
        }
        bail!(Value, "a number has more than 128 bits")
    }
}

/// A type that is written as another. The way back may refuse.
macro_rules! written_as {
    ($($ty:ty: |$value:ident| $write:expr, |$read:ident: $other:ty| $back:expr;)+) => {$(
        impl Encode for $ty {
            fn write(&self, out: &mut Vec<u8>) {
                let $value = self;
                $write.write(out);
            }
        }

        impl Decode for $ty {
            fn read(reader: &mut Reader<'_>) -> Result<Self> {
                let $read: $other = reader.read()?;
                $back
            }
        }
    )+};
}

written_as! {
    i64: |value| i128::from(*value), |number: i128| narrow(number);
    usize: |value| (*value as i128), |number: i128| narrow(number);
    bool: |value| i128::from(*value), |number: i128| {
        ensure!(matches!(number, 0 | 1), Value, "a flag is {number}, not 0 or 1");
        Ok(number == 1)
    };
    DType: |dtype| dtype.name(), |name: Arc<str>| {
        Self::ALL.into_iter().find(|dtype| dtype.name() == &*name).ok_or_else(|| unknown("dtype", &name))
    };
    Symbol: |symbol| symbol.to_string(), |name: Arc<str>| Ok(Self::new(&name));
    Shape: |shape| shape.as_slice(), |sizes: Vec<Size>| {
        ensure!(sizes.len() <= MOST_DIMENSIONS, Value, "a tensor has at most {MOST_DIMENSIONS} dimensions");
        Ok(sizes.into_iter().collect())
    };
    Window: |window| window[..], |spans: Vec<Span>| Ok(spans.into());
    Axes: |axes| axes.iter().collect::<Vec<_>>(), |axes: Vec<usize>| {
        match axes.iter().find(|&&axis| axis >= MOST_DIMENSIONS) {
            Some(axis) => bail!(Axis, "no tensor has an axis {axis}"),
            None => Ok(axes.into_iter().collect()),
        }
    };
}

fn narrow<T: TryFrom<i128>>(number: i128) -> Result<T> {
    number.try_into().map_err(|_| error!(Value, "the number {number} is out of range"))
}

impl Encode for f64 {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.to_le_bytes());
    }
}

impl Decode for f64 {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.array().map(Self::from_le_bytes)
    }
}

impl Encode for str {
    fn write(&self, out: &mut Vec<u8>) {
        self.len().write(out);
        out.extend(self.as_bytes());
    }
}

impl Decode for Arc<str> {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.text().map(Self::from)
    }
}

impl<T: Encode> Encode for [T] {
    fn write(&self, out: &mut Vec<u8>) {
        self.len().write(out);
        self.iter().for_each(|item| item.write(out));
    }
}

/// It grows as items are read, so a false length costs no memory.
impl<T: Decode> Decode for Vec<T> {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        (0..reader.length()?).map(|_| reader.read()).collect()
    }
}

impl<T: Decode, const N: usize> Decode for SmallVec<[T; N]> {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.read().map(Self::from_vec)
    }
}

impl<T: Encode> Encode for Option<T> {
    fn write(&self, out: &mut Vec<u8>) {
        self.as_slice().write(out);
    }
}

impl<T: Decode> Decode for Option<T> {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.read::<bool>()?.then(|| reader.read()).transpose()
    }
}

impl Encode for TensorType {
    fn write(&self, out: &mut Vec<u8>) {
        self.dtype.write(out);
        self.shape.write(out);
    }
}

impl Decode for TensorType {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let ty = Self { dtype: reader.read()?, shape: reader.read()? };
        ty.check().map(|()| ty)
    }
}

impl Encode for Literal {
    fn write(&self, out: &mut Vec<u8>) {
        self.ty().write(out);
        self.bytes().len().write(out);
        let start = out.len();
        out.extend(self.bytes());
        swap_unless_little_endian(&mut out[start..], self.ty().dtype);
    }
}

impl Decode for Literal {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (ty, stored): (TensorType, _) = (reader.read()?, reader.bytes()?);
        let in_range = ty.dtype != DType::Bool || stored.iter().all(|&byte| byte <= 1);
        ensure!(in_range, Value, "a bool constant holds something other than 0 or 1");
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(stored.len()).map_err(|_| error!(Memory, "no memory is left for a constant {ty}"))?;
        bytes.extend(stored);
        swap_unless_little_endian(&mut bytes, ty.dtype);
        Self::new(ty, bytes)
    }
}

fn swap_unless_little_endian(elements: &mut [u8], dtype: DType) {
    if cfg!(target_endian = "big") {
        elements.chunks_mut(dtype.bytes()).for_each(<[u8]>::reverse);
    }
}
