//! Small codes packed into words.

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[op("Pack", 1..=1, pack), op("Unpack", 2..=2, unpack)];

/// Groups of codes are the digits of numbers, whose bits lie end to end.
#[derive(Clone, Copy)]
struct Layout {
    axis: i64,
    radix: i64,
    group: i64,
    bits: i64,
}

impl Layout {
    fn read(a: &Attributes<'_>) -> Self {
        let (radix, group) = match (a.int("bits"), a.int("radix"), a.int("group_size")) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(group @ 1..64)) if radix.checked_pow(group as u32).is_some() => {
                (radix, group)
            }
            _ => {
                a.require(false, "it needs either bits, or a radix and a group_size, within their ranges");
                (2, 1)
            }
        };
        Self { axis: a.int_or("axis", -1), radix, group, bits: i64::from((radix.pow(group as u32) - 1).ilog2()) + 1 }
    }
}

/// Cuts the bytes along the last axis into fields of 1, 2, 4 or 8 bits. Each `run` of bytes gives all its lowest fields
/// first, then the next, and so on.
pub fn bit_fields(bytes: &Tensor, bits: i64, run: usize) -> Result<Tensor> {
    ensure!(bytes.dtype() == DType::U8, DType, "packed codes must be uint8, not {}", bytes.dtype());
    let last = bytes.axis(-1)?;
    let runs = bytes.split_axis(last, &[bytes.shape()[last].floor_div(&run.into()), Size::ONE, run.into()])?;
    let shifts = arange(8 / bits)?.mul(bits)?.astype(DType::U8)?.unsqueeze(1)?;
    runs.shr(shifts)?.and((1 << bits) - 1)?.merge_axes(last..last + 3)
}

fn powers(radix: i64, count: i64) -> Result<Tensor> {
    integer(radix)?.pow(arange(count)?)
}

/// Along the last axis, each number becomes its digits, the lowest first.
fn to_digits(x: &Tensor, radix: i64, count: i64) -> Result<Tensor> {
    x.unsqueeze(x.rank())?.floor_div(powers(radix, count)?)?.rem(radix)?.merge_axes(x.rank() - 1..x.rank() + 1)
}

/// The inverse, giving `len` numbers. Digits that are missing are zero, and those left over are ignored.
fn from_digits(x: &Tensor, radix: i64, count: i64, len: Option<Size>) -> Result<Tensor> {
    let (last, own) = (x.rank() - 1, &x.shape()[x.rank() - 1]);
    let len = len.unwrap_or_else(|| own.ceil_div(count));
    let (needed, sizes) = (&len * count, [len, count.into()]);
    let padded = x.pad_axis(last, Size::ZERO, (&needed - own).maximum(&Size::ZERO), 0.into())?;
    let digits = padded.part(last, Size::ZERO, needed)?.split_axis(last, &sizes)?;
    digits.mul(powers(radix, count)?)?.fold(Reduction::Sum, last + 1)
}

fn pack(a: &Attributes<'_>) -> Lowering {
    let (Layout { axis, radix, group, bits }, dtype) = (Layout::read(a), a.dtype("output_type").unwrap_or(DType::U8));
    a.require(matches!(dtype, DType::U8 | DType::U32), "the output_type must be uint8 or uint32");
    one(move |c| {
        let x = c.tensor(0)?;
        let (axis, last) = (x.axis(axis)?, x.axis(-1)?);
        let groups = from_digits(&x.astype(DType::I64)?.move_axis(axis, last)?, radix, group, None)?;
        from_digits(&to_digits(&groups, 2, bits)?, 2, 8 * dtype.bytes() as i64, None)?
            .move_axis(last, axis)?
            .astype(dtype)
    })
}

fn unpack(a: &Attributes<'_>) -> Lowering {
    let Layout { axis, radix, group, bits } = Layout::read(a);
    one(move |c| {
        let (x, count) = (c.tensor(0)?, c.size(1)?);
        let (axis, last, word) = (x.axis(axis)?, x.axis(-1)?, 8 * x.dtype().bytes() as i64);
        ensure!(
            matches!(x.dtype(), DType::U8 | DType::U32),
            DType,
            "the words must be uint8 or uint32, not {}",
            x.dtype()
        );
        let words =
            x.reshape(x.shape().with(axis, (count.ceil_div(group) * bits).ceil_div(word)))?.astype(DType::I64)?;
        let groups =
            from_digits(&to_digits(&words.move_axis(axis, last)?, 2, word)?, 2, bits, Some(count.ceil_div(group)))?;
        to_digits(&groups, radix, group)?.part(last, Size::ZERO, count)?.move_axis(last, axis)?.astype(DType::U8)
    })
}
