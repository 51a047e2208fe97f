//! Conversions between all dtypes.

use pelton_ir::{DType, Kind};

use super::{Wgsl, float};
use crate::dialect::{Dialect, rounded, wrapped};

pub fn cast(x: &str, from: DType, to: DType) -> String {
    match (from.kind(), to.kind()) {
        _ if from == to => x.to_owned(),
        (Kind::Float, Kind::Bool) => format!("u32({} != 0)", float::call("size", &[x], from)),
        (_, Kind::Bool) => format!("u32({x} != 0)"),
        (Kind::Float, Kind::Integer) => saturated(x, from, to),
        (_, Kind::Integer) => wrapped(&resized(x, from, to), to),
        (Kind::Float, Kind::Float) => between_floats(x, from, to),
        _ if to != DType::F64 => rounded(format!("f32({x})"), to),
        _ if from.is_unsigned() => format!("s_unsigned_to_f64({})", resized(x, from, DType::U64)),
        _ => format!("s_signed_to_f64({})", resized(x, from, DType::I64)),
    }
}

/// From one integer storage word to another.
fn resized(x: &str, from: DType, to: DType) -> String {
    match (Wgsl::type_name(from), Wgsl::type_name(to)) {
        // Mesa 22 loses the sign of a plain `i64(x)` when that is compared with a constant.
        ("i32", to @ ("i64" | "u64")) => format!("bitcast<{to}>((i64({x}) << 32u) >> 32u)"),
        (from, to) => {
            let (signedness, width) = (&from[..1], &to[1..]);
            format!("bitcast<{to}>({signedness}{width}({x}))")
        }
    }
}

fn saturated(x: &str, from: DType, to: DType) -> String {
    let range = to.integer_range();
    let [below, above] = [range.start(), range.end()].map(|end| format!("{}lu", end.unsigned_abs()));
    resized(&float::call("to_integer", &[x, &below, &above], from), DType::U64, to)
}

fn between_floats(x: &str, from: DType, to: DType) -> String {
    match (from, to) {
        (_, DType::F64) => format!("s_widened({x})"),
        (DType::F64, DType::F32) => format!("s_narrowed({x}, 32u)"),
        // Float32 holds 16 bits exactly, and they are enough to decide the one rounding that follows.
        (DType::F64, _) => rounded(format!("s_narrowed({x}, 16u)"), to),
        _ => rounded(x.to_owned(), to),
    }
}
