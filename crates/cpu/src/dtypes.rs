//! From a dtype to a Rust type. Each macro evaluates its body with `$T` naming the element's type.

macro_rules! match_dtype {
    ($dtype:expr, $T:ident => $body:expr; $($($variant:ident)|+ => $type:ty),+) => {
        match $dtype {
            $($(pelton_ir::DType::$variant)|+ => {
                type $T = $type;
                $body
            })+
            #[allow(unreachable_patterns)]
            other => unreachable!("the shape rule or widening rules out {other}"),
        }
    };
}

/// The integers, and bool as a `u8` that holds 0 or 1.
macro_rules! with_integer {
    ($dtype:expr, $T:ident => $body:expr) => {
        match_dtype!($dtype, $T => $body;
            Bool | U8 => u8, U16 => u16, U32 => u32, U64 => u64, I8 => i8, I16 => i16, I32 => i32, I64 => i64)
    };
}

macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        match_dtype!($dtype, $T => $body; F32 => f32, F64 => f64)
    };
}

macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match_dtype!($dtype, $T => $body; F16 => half::f16, BF16 => half::bf16, F32 => f32, F64 => f64)
    };
}

/// All that arithmetic sees, since half precision is widened first.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype.is_float() { with_real!($dtype, $T => $body) } else { with_integer!($dtype, $T => $body) }
    };
}

macro_rules! with_any {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype.is_float() { with_float!($dtype, $T => $body) } else { with_integer!($dtype, $T => $body) }
    };
}

/// An unsigned integer of the same width, for moving elements without reading them.
macro_rules! with_bits {
    ($dtype:expr, $T:ident => $body:expr) => {
        match_dtype!($dtype, $T => $body;
            Bool | U8 | I8 => u8, U16 | I16 | F16 | BF16 => u16, U32 | I32 | F32 => u32, U64 | I64 | F64 => u64)
    };
}

/// For sums and products, which wrap to the same bits with or without a sign.
macro_rules! with_wrapping {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype.is_float() { with_real!($dtype, $T => $body) } else { with_bits!($dtype, $T => $body) }
    };
}

macro_rules! with_byte {
    ($dtype:expr, $T:ident => $body:expr) => {
        match_dtype!($dtype, $T => $body; U8 => u8, I8 => i8)
    };
}
