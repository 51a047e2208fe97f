//! Lets gradients pass the operators that stand between a quantization and its dequantization.
//!
//! Such an operator runs a second time, on floats. The first run gives the values, and the second the gradients.

use pelton_tensor::mode;

use super::Declared;
use super::moving::{Data, FIRST};
use super::prelude::*;

/// For the arithmetic that quantizers leave on integers, such as the addition of a bias to the sums of a product.
pub fn in_arithmetic(operator: &str, lowering: Lowering) -> Lowering {
    match operator {
        "Abs" | "Add" | "Clip" | "Div" | "Max" | "Min" | "Mul" | "Neg" | "Relu" | "Sub" => carrying(|_| true, lowering),
        "CumSum" | "ReduceMax" | "ReduceMean" | "ReduceMin" | "ReduceSum" | "TopK" => carrying(FIRST, lowering),
        "Cast" | "CastLike" => with_twin(lowering, |_, c| Ok(vec![c.value(0)?.levels()?.into()])),
        _ => lowering,
    }
}

/// For an operator that means the same on floats as on integers.
pub fn carrying(is_data: Data, lowering: Lowering) -> Lowering {
    with_twin(lowering, move |lowering, c| lowering(&c.with_changed(is_data, Value::levels)?))
}

/// The dtype of a subgraph's value, if it may hold quantized numbers that have a gradient.
fn quantized_dtype(declared: &Declared) -> Option<DType> {
    let dtype = declared.element?.dtype().ok()?;
    (mode::is_grad_enabled() && dtype.is_integer() && dtype.bytes() <= 4).then_some(dtype)
}

/// Values as the tensors that a branch or a loop hands on. Only floats have gradients, so integers that may be
/// quantized numbers travel as floats that hold them exactly.
pub fn to_carriers<'a>(values: &[Value], declared: impl IntoIterator<Item = &'a Declared>) -> Result<Vec<Tensor>> {
    let carrier = |(value, declared): (&Value, &Declared)| match quantized_dtype(declared) {
        None => value.tensor(),
        Some(dtype) if dtype.bytes() < 4 => value.levels(),
        Some(_) => Value::from(value.tensor()?.astype(DType::F64)?).with_gradient_of(&value.levels()?)?.tensor(),
    };
    values.iter().zip(declared).map(carrier).collect()
}

/// The reverse of [`to_carriers`].
pub fn from_carriers<'a>(carriers: &[Tensor], declared: impl IntoIterator<Item = &'a Declared>) -> Result<Vec<Value>> {
    let value = |(carrier, declared): (&Tensor, &Declared)| match quantized_dtype(declared) {
        None => Ok(carrier.clone().into()),
        Some(dtype) => Value::from(carrier.detach().astype(dtype)?).with_gradient_of(carrier),
    };
    carriers.iter().zip(declared).map(value).collect()
}

fn with_twin(
    lowering: Lowering,
    twin: impl Fn(&Lowering, &Call<'_>) -> Result<Vec<Value>> + Send + Sync + 'static,
) -> Lowering {
    values(move |c| {
        if !c.inputs.iter().flatten().any(Value::is_rounded) {
            return lowering(c);
        }
        let stored = c.inputs.iter().map(|input| input.as_ref().map(|value| value.stored().clone()));
        let pairs = lowering(&Call::new(stored.collect(), c.context))?.into_iter().zip(twin(&lowering, c)?);
        pairs.map(|(exact, twin)| exact.with_gradient_of(&twin.tensor()?)).collect()
    })
}
