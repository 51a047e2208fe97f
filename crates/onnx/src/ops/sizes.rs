//! Arithmetic on symbolic sizes, with which exporters work out shapes.

use pelton_ir::{BinaryOp, CompareOp};
use pelton_tensor::trace::Relation;

use super::prelude::*;
use crate::value::MOST_SIZES;

pub type Rule = fn(&[Size]) -> Option<Size>;

/// Applies `rule` elementwise, if all inputs are known sizes and some are symbolic. Where it gives None, so does this.
pub fn on_sizes(c: &Call<'_>, dtype: Option<DType>, rule: impl Fn(&[Size]) -> Option<Size>) -> Result<Option<Value>> {
    if !c.inputs.iter().flatten().any(|input| matches!(input, Value::Sizes(..))) {
        return Ok(None);
    }
    let inputs = c.values_from(0)?;
    let shape = inputs.iter().try_fold(Shape::default(), |shape, input| shape.broadcast(input.shape()?))?;
    let Some(count) = shape.element_count().known().ok().filter(|&count| count <= MOST_SIZES) else { return Ok(None) };
    let mut columns = Vec::new();
    for input in &inputs {
        match input.known_sizes()?.filter(|sizes| sizes.len() == 1 || sizes.len() == count) {
            Some(sizes) => columns.push(sizes),
            None => return Ok(None),
        }
    }
    let dtype = dtype.map_or_else(|| inputs[inputs.len() - 1].element()?.dtype(), Ok)?;
    let fits = |size: &Size| size.is_valid() && Scalar::from(size.clone()).check_fits(dtype).is_ok();
    let row = |at: usize| columns.iter().map(|column| column[at % column.len()].clone()).collect::<Vec<_>>();
    let sizes = (0..count).map(|at| rule(&row(at)).filter(fits)).collect::<Option<Vec<_>>>();
    sizes.map(|sizes| Value::from_sizes(shape, sizes, dtype)).transpose()
}

pub fn binary(op: BinaryOp, sizes: &[Size]) -> Option<Size> {
    let (first, rest) = sizes.split_first()?;
    let is_natural = |size: &Size| trace::decide(size, Relation::NotNegative) == Some(true);
    rest.iter().try_fold(first.clone(), |a, b| match op {
        BinaryOp::Add => Some(a + b),
        BinaryOp::Sub => Some(a - b),
        BinaryOp::Mul | BinaryOp::And => Some(a * b),
        BinaryOp::Max | BinaryOp::Or => Some(a.maximum(b)),
        BinaryOp::Min => Some(a.minimum(b)),
        // ONNX's division rounds toward zero.
        BinaryOp::Div => (is_natural(&a) && is_natural(b)).then(|| a.floor_div(b)),
        BinaryOp::Rem => Some(&a - a.floor_div(b) * b),
        _ => None,
    })
}

/// 1 or 0, as a size. Only what must choose by it makes a guard.
pub fn compare(op: CompareOp, sizes: &[Size]) -> Option<Size> {
    let [a, b] = sizes else { return None };
    let less = |a: &Size, b: &Size| match () {
        () if a.surely_less(b) => Size::ONE,
        () if b.surely_at_most(a) => Size::ZERO,
        () => (b - a).maximum(&Size::ZERO).minimum(&Size::ONE),
    };
    Some(match op {
        CompareOp::Lt => less(a, b),
        CompareOp::Gt => less(b, a),
        CompareOp::Le => Size::ONE - less(b, a),
        CompareOp::Ge => Size::ONE - less(a, b),
        CompareOp::Ne if !a.may_equal(b) => Size::ONE,
        CompareOp::Ne => less(a, b) + less(b, a),
        CompareOp::Eq => Size::ONE - compare(CompareOp::Ne, sizes)?,
    })
}

pub const SELECT: Rule = |sizes| {
    let [flag, if_true, if_false] = sizes else { return None };
    Some(match (if_true != if_false).then(|| trace::decide(flag, Relation::NotZero)) {
        None | Some(Some(true)) => if_true.clone(),
        Some(Some(false)) => if_false.clone(),
        Some(None) => flag * if_true + (Size::ONE - flag) * if_false,
    })
};

/// A condition's answer, unless it depends on data.
pub fn decided(condition: &Value) -> Result<Option<bool>> {
    let shape = condition.shape()?;
    ensure!(
        shape.element_count().may_equal(&Size::ONE),
        Value,
        "the condition must have one element, not shape {shape}"
    );
    Ok(condition.known_sizes()?.and_then(|flags| trace::decide(flags.first()?, Relation::NotZero)))
}
