use crate::Kind;

const ANY: &[Kind] = &[Kind::Bool, Kind::Integer, Kind::Float];
const NUMBERS: &[Kind] = &[Kind::Integer, Kind::Float];
const FLOATS: &[Kind] = &[Kind::Float];
const INTEGERS: &[Kind] = &[Kind::Integer];
const BITS: &[Kind] = &[Kind::Bool, Kind::Integer];

/// Each row gives an operation, its name in the Array API (whose meaning it has), and the kinds that it accepts.
macro_rules! operations {
    ($(#[$doc:meta])* $name:ident { $($variant:ident $text:literal $kinds:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name {
            $($variant,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }

            #[inline]
            pub fn accepts(self, kind: Kind) -> bool {
                match self {
                    $(Self::$variant => $kinds.contains(&kind),)+
                }
            }
        }
    };
}

operations! {
    UnaryOp {
        Neg "negative" NUMBERS,
        Abs "abs" ANY,
        Sign "sign" NUMBERS,
        Not "bitwise_invert" BITS,
        Floor "floor" ANY,
        Ceil "ceil" ANY,
        Round "round" ANY,
        Trunc "trunc" ANY,
        Sqrt "sqrt" FLOATS,
        Exp "exp" FLOATS,
        Expm1 "expm1" FLOATS,
        Log "log" FLOATS,
        Log1p "log1p" FLOATS,
        Log2 "log2" FLOATS,
        Log10 "log10" FLOATS,
        Sin "sin" FLOATS,
        Cos "cos" FLOATS,
        Tan "tan" FLOATS,
        Asin "asin" FLOATS,
        Acos "acos" FLOATS,
        Atan "atan" FLOATS,
        Sinh "sinh" FLOATS,
        Cosh "cosh" FLOATS,
        Tanh "tanh" FLOATS,
        Asinh "asinh" FLOATS,
        Acosh "acosh" FLOATS,
        Atanh "atanh" FLOATS,
        Erf "erf" FLOATS,
    }
}

operations! {
    /// Integer arithmetic wraps. Integer division by zero and a negative integer exponent fail.
    BinaryOp {
        Add "add" ANY,
        Sub "subtract" NUMBERS,
        Mul "multiply" ANY,
        Div "divide" FLOATS,
        FloorDiv "floor_divide" NUMBERS,
        Rem "remainder" NUMBERS,
        Pow "pow" NUMBERS,
        Max "maximum" ANY,
        Min "minimum" ANY,
        Atan2 "atan2" FLOATS,
        Hypot "hypot" FLOATS,
        CopySign "copysign" FLOATS,
        NextAfter "nextafter" FLOATS,
        And "bitwise_and" BITS,
        Or "bitwise_or" BITS,
        Xor "bitwise_xor" BITS,
        Shl "bitwise_left_shift" INTEGERS,
        Shr "bitwise_right_shift" INTEGERS,
    }
}

operations! {
    CompareOp {
        Eq "equal" ANY,
        Ne "not_equal" ANY,
        Lt "less" ANY,
        Le "less_equal" ANY,
        Gt "greater" ANY,
        Ge "greater_equal" ANY,
    }
}
