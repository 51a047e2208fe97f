//! Lets gradients pass the operators that stand between a quantization and its dequantization.
//!
//! Such an operator runs a second time, on floats. The first run gives the values, and the second the gradients.

use super::moving::Data;
use super::prelude::*;

/// For the arithmetic that quantizers leave on integers, such as the addition of a bias to the sums of a product.
pub fn in_arithmetic(operator: &str, lowering: Lowering) -> Lowering {
    match operator {
        "Add" | "Sub" | "Mul" | "Max" | "Min" | "Clip" | "Relu" => carrying(|_| true, lowering),
        "Cast" | "CastLike" => with_twin(lowering, |_, c| Ok(vec![c.value(0)?.levels()?.into()])),
        _ => lowering,
    }
}

/// For an operator that means the same on floats as on integers.
pub fn carrying(is_data: Data, lowering: Lowering) -> Lowering {
    with_twin(lowering, move |lowering, c| {
        let as_floats = |(at, input): (usize, &Option<Value>)| match input {
            Some(value) if is_data(at) => Ok(Some(value.levels()?.into())),
            _ => Ok(input.clone()),
        };
        lowering(&Call::new(c.inputs.iter().enumerate().map(as_floats).collect::<Result<_>>()?, c.context))
    })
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
