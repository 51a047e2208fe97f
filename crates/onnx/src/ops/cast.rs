//! Changing the element type.

use super::limits::check_room;
use super::prelude::*;
use super::sizes::{self, on_sizes};
use crate::file::tensor::bytes_of;
use crate::value::{Rounding, Table};

pub const OPERATORS: &[Operator] = &[
    op("BitCast", 1..=1, |a| {
        let to = target(a);
        one(move |c| reinterpret(c.value(0)?, to))
    }),
    op("Cast", 1..=1, |a| {
        let (to, rounding) = (target(a), rounding(a));
        one(move |c| cast(c, to, rounding))
    }),
    op("CastLike", 2..=2, |a| {
        let rounding = rounding(a);
        one(move |c| cast(&Call::new(c.inputs[..1].to_vec(), c.context), c.value(1)?.element()?, rounding))
    }),
];

/// Casts the first input, whatever the node asks for.
pub fn cast_to_float32() -> Lowering {
    one(|c| numbers(c.value(0)?, Element::FLOAT)?.astype(DType::F32))
}

fn target(a: &Attributes<'_>) -> Element {
    a.checked("to", Element::from_code(a.required("to", Attributes::int))).unwrap_or(Element::FLOAT)
}

fn rounding(a: &Attributes<'_>) -> Rounding {
    let modes = [("up", Rounding::UP), ("down", Rounding::DOWN), ("nearest", Rounding::NEAREST)];
    Rounding { saturates: a.flag_or("saturate", true), threshold: a.choice("round_mode", &modes) }
}

fn cast(c: &Call<'_>, to: Element, rounding: Rounding) -> Result<Value> {
    let x = c.value(0)?;
    let sizes = match to {
        _ if x.element()? == to => return Ok(x.clone()),
        Element::Plain(dtype @ (DType::I32 | DType::I64)) => on_sizes(c, Some(dtype), |sizes| sizes.first().cloned())?,
        Element::Plain(DType::Bool) => {
            on_sizes(c, Some(DType::Bool), |x| sizes::compare(pelton_ir::CompareOp::Ne, &[x[0].clone(), Size::ZERO]))?
        }
        _ => None,
    };
    Ok(match (sizes, to) {
        (Some(sizes), _) => sizes,
        (None, Element::Plain(dtype)) => numbers(x, to)?.astype(dtype)?.into(),
        (None, Element::Narrow(narrow)) => Value::Codes(narrow.encode(&numbers(x, to)?, rounding)?, narrow),
        (None, Element::String) => Value::Strings(print(&numbers(x, to)?)?),
    })
}

fn numbers(x: &Value, to: Element) -> Result<Tensor> {
    if let Value::Strings(strings) = x { parse(strings, to) } else { x.numbers() }
}

fn parse(strings: &Table<String>, to: Element) -> Result<Tensor> {
    let (texts, shape) = (strings.items().iter().map(|text| text.trim()), strings.shape().clone());
    // Going through float64 would blur large integers.
    if let Ok(integers) =
        texts.clone().map(|text| text.parse::<i128>().map(|x| x as i64)).collect::<Result<Vec<_>, _>>()
        && to.dtype().is_ok_and(DType::is_integer)
    {
        return Tensor::from_slice(&integers, shape);
    }
    let numbers = texts.map(|text| text.parse::<f64>().map_err(|_| error!(Value, "{text:?} is not a number")));
    Tensor::from_slice(&numbers.collect::<Result<Vec<_>>>()?, shape)
}

fn print(x: &Tensor) -> Result<Table<String>> {
    ensure!(!x.is_traced(), Unsupported, "cannot be compiled, since it makes strings");
    const USUAL_DIGITS: usize = 16;
    check_room(x.shape(), size_of::<String>() + USUAL_DIGITS, 0)?;
    fn texts<T: ToString>(numbers: Vec<T>) -> Vec<String> {
        numbers.iter().map(|number| number.to_string().replace("inf", "INF")).collect()
    }
    let items = match x.dtype() {
        DType::U64 => texts(x.to_vec::<u64>()?),
        DType::F64 => texts(x.to_vec::<f64>()?),
        dtype if dtype.is_float() => texts(x.to_vec::<f32>()?),
        _ => texts(x.to_vec::<i64>()?),
    };
    Table::new(x.shape().clone(), items)
}

fn reinterpret(x: &Value, to: Element) -> Result<Value> {
    let from = x.element()?;
    ensure!(from.bits() == to.bits() && to != Element::String, DType, "cannot read the bits of {from} as {to}");
    let bits = if let Value::Codes(codes, _) = x { codes.clone() } else { x.tensor()?.detach() };
    let dtype = to.dtype().unwrap_or(DType::U8);
    // Between integers, a conversion keeps the bits.
    let bits = if bits.dtype() == dtype || !(bits.dtype().is_float() || dtype.is_float()) {
        bits.astype(dtype)?
    } else {
        ensure!(!bits.is_traced(), Unsupported, "cannot be compiled, since it reads the bits of floats");
        bits.wait()?;
        Tensor::from_bytes(TensorType::new(dtype, bits.shape().clone()), &bytes_of(&bits)?)?
    };
    Ok(if let Element::Narrow(narrow) = to { Value::Codes(bits, narrow) } else { bits.into() })
}
