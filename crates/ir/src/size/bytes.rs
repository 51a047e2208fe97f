//! A size as bytes: its terms, each a coefficient and factors. Reading evaluates them, so any order will do.

use super::polynomial::{Atom, Function, terms_of};
use super::{Size, Symbol};
use crate::encoding::{self, Decode, Encode, Reader};
use crate::{Result, ensure};

impl Encode for Size {
    fn write(&self, out: &mut Vec<u8>) {
        // An invalid size becomes one that is invalid too.
        let division_by_zero = || vec![(vec![Atom::Call(Function::FloorDiv, Self::ONE, Self::ZERO)], 1)];
        let terms = terms_of(self).unwrap_or_else(division_by_zero);
        terms.len().write(out);
        for (factors, coefficient) in terms {
            coefficient.write(out);
            factors.write(out);
        }
    }
}

impl Decode for Size {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let mut sum = Self::ZERO;
        for _ in 0..reader.length()? {
            let mut term = Self::from(reader.read::<i64>()?);
            for _ in 0..reader.length()? {
                term = term * reader.nested(read_factor)?;
            }
            sum = sum + term;
        }
        ensure!(sum.is_valid(), Value, "a size overflows, divides by zero or is too long an expression");
        Ok(sum)
    }
}

impl Encode for Atom {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Symbol(symbol) => {
                "symbol".write(out);
                symbol.write(out);
            }
            Self::Call(function, a, b) => {
                function.name().write(out);
                a.write(out);
                b.write(out);
            }
        }
    }
}

fn read_factor(reader: &mut Reader<'_>) -> Result<Size> {
    let name = reader.text()?;
    match Function::ALL.into_iter().find(|function| function.name() == name) {
        Some(function) => Ok(function.apply(&reader.read()?, &reader.read()?)),
        None if name == "symbol" => reader.read::<Symbol>().map(Size::from),
        None => Err(encoding::unknown("function of sizes", name)),
    }
}
