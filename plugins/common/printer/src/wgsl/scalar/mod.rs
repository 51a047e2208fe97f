//! Arithmetic on single elements, with the results that the CPU gives.
//!
//! WGSL promises little about floats: its functions are loose, and a compiler may assume that there is no NaN or
//! infinity, flush subnormals, and regroup a sum. So only the sums, differences and products of normal float32 are
//! left to the device. The rest is spelled out in the library, mostly on the bits, and this module picks what to call.

mod cast;
mod float;
mod integer;

use std::sync::LazyLock;

use pelton_ir::{CompareOp, DType, Distribution, Op, lookup};

use self::cast::cast;
use crate::dialect::{Dialect, Variable, digits, operator, rounded};
use crate::library::{Library, Placeholders};

const PLAIN: &[&str] = &[
    include_str!("library/activation.wgsl"),
    include_str!("library/exponential.wgsl"),
    include_str!("library/float32.wgsl"),
    include_str!("library/float64.wgsl"),
    include_str!("library/half.wgsl"),
    include_str!("library/logarithm.wgsl"),
    include_str!("library/power.wgsl"),
    include_str!("library/random.wgsl"),
    include_str!("library/trigonometry.wgsl"),
];

const FLOATS: Placeholders<2> = &[
    ("$T", ["f32", "f64"]),
    ("$Float", ["f32", "u64"]),
    ("$Bits", ["u32", "u64"]),
    ("$Signed", ["i32", "i64"]),
    ("$WIDTH", ["32", "64"]),
    ("$FRACTION", ["23", "52"]),
    ("$BIAS", ["127", "1023"]),
    ("$SIGN", ["0x80000000u", "0x8000000000000000lu"]),
    ("$HALF", ["0x3f000000u", "0x3fe0000000000000lu"]),
    ("$ONE", ["0x3f800000u", "0x3ff0000000000000lu"]),
    ("$INFINITY", ["0x7f800000u", "0x7ff0000000000000lu"]),
    ("$NAN", ["0x7fc00000u", "0x7ff8000000000000lu"]),
];
const INTEGERS: Placeholders<4> = &[("$T", ["i32", "u32", "i64", "u64"]), ("$WIDTH", ["32", "32", "64", "64"])];

pub(crate) static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    Library::default()
        .with::<1>(PLAIN, &[])
        .with(&[include_str!("library/float_bits.wgsl"), include_str!("library/float_parts.wgsl")], FLOATS)
        .with(&[include_str!("library/integer.wgsl")], INTEGERS)
});

pub struct Wgsl;

impl Dialect for Wgsl {
    const HAS_FLOAT64: bool = false;

    fn expression(op: &Op, operands: &[Variable<'_>]) -> Option<String> {
        lookup!((op, operands), {
            (&Op::Unary(op), &[(x, dtype)]) if dtype.is_float() => float::unary(op, x, dtype)?,
            (&Op::Unary(op), &[(x, dtype)]) => integer::unary(op, x, dtype)?,
            (&Op::Binary(op), &[(a, dtype), (b, _)]) if dtype.is_float() => float::binary(op, a, b, dtype)?,
            (&Op::Binary(op), &[(a, dtype), (b, _)]) => integer::binary(op, a, b, dtype)?,
            (&Op::Compare(op), &[(a, dtype), (b, _)]) => format!("u32({})", comparison(op, a, b, dtype)),
            (Op::Select, [(condition, _), (yes, _), (no, _)]) => format!("select({no}, {yes}, {condition} != 0u)"),
            (&Op::Cast(to), &[(x, from)]) => cast(x, from, to),
            (Op::Composite(composite), _) => float::activation(composite, operands)?,
        })
    }

    fn sample(distribution: Distribution, dtype: DType, [key, offset, position, first, second]: [&str; 5]) -> String {
        let place = format!("s_Stream({key}, {offset}), {position}");
        match (distribution, dtype) {
            (Distribution::Uniform, DType::F64) => format!("s_uniform_f64({place})"),
            (Distribution::Uniform, _) => rounded(format!("s_uniform({place}, {}u)", digits(dtype)), dtype),
            (Distribution::Normal, DType::F64) => unreachable!("normal numbers in float64 are not supported"),
            (Distribution::Normal, _) => rounded(format!("s_normal({place})"), dtype),
            (Distribution::Bernoulli { .. }, _) => {
                let value =
                    if dtype == DType::F64 { second.to_owned() } else { format!("s_from_bits_f32(u32({second}))") };
                format!("select({}(0), {value}, u64(s_word({place})) < {first})", Self::type_name(dtype))
            }
            (Distribution::Integer { .. }, _) => format!("s_random_integer({place}, {first}, {second})"),
        }
    }

    fn parameter(number: usize) -> String {
        format!("parameters[{}].{}", number / 4, ["x", "y", "z", "w"][number % 4])
    }

    /// The driver decides.
    fn unrolled(_: usize) -> String {
        String::new()
    }

    fn load(array: usize, _: DType, position: &str) -> String {
        format!("load{array}({position})")
    }

    fn store(array: usize, position: &str, (value, _): Variable<'_>) -> String {
        format!("store{array}({position}, {value});\n")
    }
}

/// A WGSL `bool`.
fn comparison(op: CompareOp, a: &str, b: &str, dtype: DType) -> String {
    let operator = operator(op);
    if !dtype.is_float() {
        return format!("{a} {operator} {b}");
    }
    let [a_rank, b_rank] = [a, b].map(|x| float::call("rank", &[x], dtype));
    let unordered = float::call("either_is_nan", &[a, b], dtype);
    let nan_rule = if op == CompareOp::Ne { "| " } else { "& !" };
    format!("({a_rank} {operator} {b_rank}) {nan_rule}{unordered}")
}
