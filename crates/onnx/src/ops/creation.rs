//! Tensors made from little or nothing.

use pelton_ops::positions;
use pelton_tensor::trace::Relation;

use super::moving::{FIRST, moving};
use super::prelude::*;
use crate::value::Table;

pub const OPERATORS: &[Operator] = &[
    // A well-formed one becomes one of the model's constants, and never gets here.
    op("Constant", 0..=0, |a| {
        let (value, _) = constant(a);
        one(move |_| value.clone())
    }),
    op("ConstantOfShape", 1..=1, constant_of_shape),
    op("EyeLike", 1..=1, eye_like),
    op("OneHot", 3..=3, one_hot),
    op("Range", 3..=3, range),
];

/// The value of a Constant node, and its site in the file if it has one.
pub fn constant(a: &Attributes<'_>) -> (Result<Value>, Option<usize>) {
    if let Some((value, site)) = a.stored("value").or_else(|| a.stored("sparse_value")) {
        return (value, Some(site));
    }
    fn listed<T>(one: Option<T>, many: impl FnOnce() -> Option<Vec<T>>) -> Option<(Shape, Vec<T>)> {
        one.map(|item| (Shape::default(), vec![item]))
            .or_else(|| many().map(|items| (Shape::from([items.len()]), items)))
    }
    let value = if let Some((shape, floats)) = listed(a.float("value_float"), || a.floats("value_floats")) {
        Tensor::from_slice(&floats, shape).and_then(|x| x.astype(DType::F32)).map(Value::Tensor)
    } else if let Some((shape, ints)) = listed(a.int("value_int"), || a.ints("value_ints")) {
        Tensor::from_slice(&ints, shape).map(Value::Tensor)
    } else if let Some((shape, texts)) = listed(a.text("value_string"), || a.texts("value_strings")) {
        Table::new(shape, texts).map(Value::Strings)
    } else {
        Err(error!(Value, "a Constant node has no value"))
    };
    (value, None)
}

fn constant_of_shape(a: &Attributes<'_>) -> Lowering {
    let value = a.stored("value").and_then(|(value, _)| a.checked("value", value));
    let spread = moving(FIRST, one(|c| c.tensor(0)?.scalar()?.broadcast_to(c.sizes(1)?.into_iter().collect())));
    values(move |c| match (&value, value.as_ref().map_or(Some(0.into()), Value::known_number)) {
        (_, Some(number)) => {
            let dtype = value.as_ref().map_or(Ok(DType::F32), |value| value.element()?.dtype())?;
            Ok(vec![Tensor::full(TensorType::new(dtype, &c.sizes(0)?[..]), number)?.into()])
        }
        (value, None) => spread(&Call::new(vec![value.clone(), c.get(0).cloned()], c.context)),
    })
}

fn eye_like(a: &Attributes<'_>) -> Lowering {
    let (dtype, offset) = (a.dtype("dtype"), a.int_or("k", 0));
    one(move |c| {
        let x = c.tensor(0)?;
        let [rows, columns] = x.sizes("the input")?;
        positions::eye(&rows, &columns, &integer(offset)?)?.astype(dtype.unwrap_or(x.dtype()))
    })
}

fn one_hot(a: &Attributes<'_>) -> Lowering {
    let (axis, wraps) = (a.int_or("axis", -1), a.opset >= 11);
    let pick = one(move |c| {
        let (indices, choices) = (c.tensor(0)?.astype(DType::I64)?, c.tensor(2)?.reshape([2usize])?);
        let depth = c.size(1)?;
        let indices = if wraps { indices.unless(&indices.lt(0)?, indices.add(depth.clone())?)? } else { indices };
        positions::one_hot(&indices, &depth, axis)?.choose(choices.at(0, 1usize)?, choices.at(0, 0usize)?)
    });
    moving(|input| input == 2, pick)
}

fn range(a: &Attributes<'_>) -> Lowering {
    let stash = a.dtype("stash_type").unwrap_or(DType::F32);
    one(move |c| {
        let dtype = c.value(0)?.element()?.dtype()?;
        let wide = if dtype.is_half() {
            stash
        } else if dtype.is_float() {
            dtype
        } else {
            DType::I64
        };
        let [start, limit, step] = [0, 1, 2].map(|input| c.tensor(input)?.scalar()?.astype(wide));
        let (start, limit, step) = (start?, limit?, step?);
        let known =
            |input| Ok::<_, pelton_ir::Error>(c.value(input)?.known_sizes()?.and_then(|sizes| sizes.first().cloned()));
        let count = match (known(0)?, known(1)?, known(2)?.and_then(|step| step.constant())) {
            (_, _, Some(0)) => bail!(Value, "the step cannot be zero"),
            (Some(start), Some(limit), Some(step)) => {
                let distance = if step > 0 { limit - start } else { start - limit };
                // The maximum would hide from later sizes that this one is, say, the length of a sequence.
                let is_natural = trace::decide(&distance, Relation::NotNegative) == Some(true);
                if is_natural { distance } else { distance.maximum(&Size::ZERO) }.ceil_div(step.saturating_abs())
            }
            _ if wide.is_float() => {
                // In float32, 1 / 0.01 is 100, though a hundred such steps fall short of 1.
                let exact = |x: &Tensor| x.detach().astype(DType::F64);
                let count = exact(&limit.sub(&start)?)?.div(exact(&step)?)?.ceil()?;
                count
                    .require(&count.abs()?.lt(f64::INFINITY)?, "the range has no end")?
                    .maximum(0)?
                    .astype(DType::I64)?
                    .to_size()?
            }
            _ => start.sub(&limit)?.floor_div(&step)?.neg()?.maximum(0)?.to_size()?,
        };
        arange(count)?.astype(wide)?.mul(step)?.add(start)?.astype(dtype)
    })
}
