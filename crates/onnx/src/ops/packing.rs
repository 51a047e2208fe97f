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

/// The inverse. Digits that are missing from the last number are zero.
fn from_digits(x: &Tensor, radix: i64, count: i64) -> Result<Tensor> {
    let (last, own) = (x.rank() - 1, &x.shape()[x.rank() - 1]);
    let sizes = [own.ceil_div(count), count.into()];
    let digits = x.pad_axis(last, Size::ZERO, &sizes[0] * count - own, 0.into())?.split_axis(last, &sizes)?;
    digits.mul(powers(radix, count)?)?.fold(Reduction::Sum, last + 1)
}

/// Along the last axis, lays fields of `from` bits end to end, and cuts them into `len` fields of `to` bits.
fn recut(x: &Tensor, from: i64, to: i64, len: Size) -> Result<Tensor> {
    let (last, mask) = (x.rank() - 1, |bits: i64| i64::MAX >> (63 - bits));
    let most_touched = (to + from - 1) / from + i64::from(from % to != 0 && to % from != 0);
    let fields = x.and(mask(from))?.pad_axis(last, Size::ZERO, most_touched, 0.into())?;
    let first_bits = arange(len)?.mul(to)?;
    let mut result = integer(0usize)?;
    for touched in 0..most_touched {
        let positions = first_bits.floor_div(from)?.add(touched)?;
        let offsets = positions.mul(from)?.sub(&first_bits)?;
        let moved = fields.take(&positions, last)?.shl(offsets.clamp(0, 63)?)?.shr(offsets.neg()?.maximum(0)?)?;
        result = result.or(moved)?;
    }
    result.and(mask(to))
}

fn pack(a: &Attributes<'_>) -> Lowering {
    let (Layout { axis, radix, group, bits }, dtype) = (Layout::read(a), a.dtype("output_type").unwrap_or(DType::U8));
    a.require(matches!(dtype, DType::U8 | DType::U32), "the output_type must be uint8 or uint32");
    one(move |c| {
        let x = c.tensor(0)?;
        let (axis, last) = (x.axis(axis)?, x.axis(-1)?);
        let groups = from_digits(&x.astype(DType::I64)?.move_axis(axis, last)?, radix, group)?;
        let word = 8 * dtype.bytes() as i64;
        recut(&groups, bits, word, (&groups.shape()[last] * bits).ceil_div(word))?.move_axis(last, axis)?.astype(dtype)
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
        let groups = recut(&words.move_axis(axis, last)?, word, bits, count.ceil_div(group))?;
        to_digits(&groups, radix, group)?.part(last, Size::ZERO, count)?.move_axis(last, axis)?.astype(DType::U8)
    })
}
