//! Arithmetic on single elements in CUDA C++, with the results that the CPU gives.

use std::sync::LazyLock;

use pelton_ir::{BinaryOp, Composite, DType, Distribution, Kind, Op, UnaryOp, lookup};

use crate::dialect::{Dialect, Variable, digits, operator, rounded, wrapped};
use crate::library::Library;

pub(crate) static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    const INTEGERS: [&str; 4] = ["i32", "u32", "i64", "u64"];
    Library::default()
        .with::<1>(&[include_str!("plain.cuh")], &[])
        .with(&[include_str!("float.cuh")], &[("$T", ["f32", "f64"]), ("$f", ["f", ""])])
        .with(
            &[include_str!("integer.cuh")],
            &[("$T", INTEGERS), ("$U", ["u32", "u32", "u64", "u64"]), ("$WIDTH", ["32", "32", "64", "64"])],
        )
});

pub struct Cuda;

impl Dialect for Cuda {
    const HAS_FLOAT64: bool = true;

    fn expression(op: &Op, operands: &[Variable<'_>]) -> Option<String> {
        let (dtype, names) = (operands.last()?.1, operands.iter().map(|operand| operand.0).collect::<Vec<_>>());
        let call = |name: &str| format!("{name}({})", names.join(", "));
        let own = |name: &str| {
            if dtype.is_float() {
                rounded(call(&format!("s_{name}")), dtype)
            } else {
                wrapped(&call(&format!("s_{name}")), dtype)
            }
        };
        let standard =
            |name: &str| rounded(call(&format!("{name}{}", if dtype == DType::F64 { "" } else { "f" })), dtype);
        // CUDA's float32 versions of these are not exact for whole powers.
        let in_float64 = |name: &str| {
            let wide: Vec<_> = names.iter().map(|name| format!("f64({name})")).collect();
            cast(&format!("{name}({})", wide.join(", ")), DType::F64, dtype)
        };
        lookup!((op, &names[..]), {
            (&Op::Unary(op), &[x]) => match op {
                UnaryOp::Not if dtype == DType::Bool => format!("({x} ^ 1u)"),
                UnaryOp::Not => wrapped(&format!("(~{x})"), dtype),
                UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Sign => own(op.name()),
                _ if !dtype.is_float() => x.to_owned(),
                UnaryOp::Round => standard("rint"),
                UnaryOp::Log2 | UnaryOp::Log10 => in_float64(op.name()),
                _ => standard(op.name()),
            },
            (&Op::Binary(op), &[a, b]) => match op {
                BinaryOp::Add if dtype == DType::Bool => format!("({a} | {b})"),
                BinaryOp::And => format!("({a} & {b})"),
                BinaryOp::Or => format!("({a} | {b})"),
                BinaryOp::Xor => format!("({a} ^ {b})"),
                BinaryOp::Pow if dtype.is_float() => in_float64(op.name()),
                BinaryOp::NextAfter if dtype.is_half() => call(&format!("s_nextafter_{dtype}")),
                BinaryOp::Atan2 | BinaryOp::CopySign | BinaryOp::NextAfter => standard(op.name()),
                _ => own(op.name()),
            },
            (&Op::Compare(op), &[a, b]) => format!("u32({a} {} {b})", operator(op)),
            (Op::Select, &[condition, yes, no]) => format!("({condition} ? {yes} : {no})"),
            (&Op::Cast(to), &[x]) => cast(x, dtype, to),
            (&Op::Composite(Composite::Activation(kind)), _) => own(kind.name()),
            (&Op::Composite(Composite::ActivationGrad(kind)), _) => own(kind.gradient()),
            (Op::Composite(Composite::TanhGrad), _) => own(op.name()),
        })
    }

    fn sample(distribution: Distribution, dtype: DType, [key, offset, position, first, second]: [&str; 5]) -> String {
        let place = format!("{key}, {offset}, {position}");
        match (distribution, dtype) {
            (Distribution::Uniform, DType::F64) => format!("s_uniform_f64({place})"),
            (Distribution::Uniform, _) => rounded(format!("s_uniform({place}, {}u)", digits(dtype)), dtype),
            (Distribution::Normal, DType::F64) => format!("s_normal_f64({place})"),
            (Distribution::Normal, _) => rounded(format!("s_normal({place})"), dtype),
            (Distribution::Bernoulli { .. }, _) => {
                let (ty, bits) = (Self::type_name(dtype), if dtype == DType::F64 { "u64" } else { "u32" });
                format!("(s_word({place}) < {first} ? bitcast<{ty}>({bits}({second})) : 0)")
            }
            (Distribution::Integer { .. }, _) => format!("s_random_integer({place}, {first}, {second})"),
        }
    }

    fn parameter(number: usize) -> String {
        format!("parameters.words[{number}]")
    }

    fn unrolled(steps: usize) -> String {
        format!("#pragma unroll {steps}")
    }

    fn load(array: usize, dtype: DType, position: &str) -> String {
        let element = format!("data{array}[{position}]");
        match dtype {
            DType::Bool => format!("u32({element} != 0)"),
            DType::F16 => format!("from_float16({element})"),
            DType::BF16 => format!("bitcast<f32>(u32({element}) << 16u)"),
            _ => format!("{}({element})", Self::type_name(dtype)),
        }
    }

    fn store(array: usize, position: &str, (value, dtype): Variable<'_>) -> String {
        let element = match dtype {
            DType::F16 => format!("to_float16({value})"),
            DType::BF16 => format!("u16(bitcast<u32>({value}) >> 16u)"),
            _ => format!("{}({value})", element_type(dtype)),
        };
        format!("data{array}[{position}] = {element};\n")
    }
}

/// The type of an element in memory.
pub fn element_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::U8 => "u8",
        DType::I8 => "i8",
        DType::U16 | DType::F16 | DType::BF16 => "u16",
        DType::I16 => "i16",
        _ => Cuda::type_name(dtype),
    }
}

fn cast(x: &str, from: DType, to: DType) -> String {
    let ty = Cuda::type_name(to);
    match (from.kind(), to.kind()) {
        _ if from == to => x.to_owned(),
        (_, Kind::Bool) => format!("u32({x} != 0)"),
        (Kind::Float, Kind::Integer) => {
            let [lowest, highest] = [to.integer_range().start(), to.integer_range().end()].map(|&end| end as u64);
            format!("s_to_integer({x}, {ty}({lowest}ull), {ty}({highest}ull))")
        }
        (_, Kind::Integer) => wrapped(&format!("{ty}({x})"), to),
        _ if from == DType::F64 && to.is_half() => rounded(format!("s_rounded_to_odd({x})"), to),
        _ => rounded(format!("{ty}({x})"), to),
    }
}
