//! Learning the types of a model's values without running it, even if it cannot run.

use pelton_ir::{DType, Result, Shape, TensorType};
use pelton_tensor::mode::Mode;
use pelton_tensor::{Handle, Tensor, trace};

use super::walk::with_walk;
use super::{Driver, Model, Port, ValueType};
use crate::value::{Element, Value};

/// The shape of an input. Each axis has its length, and a name if that length may vary.
pub type Example = Vec<(usize, Option<String>)>;

struct Survey;

impl Driver for Survey {}

impl Model {
    /// The outputs as a trace on inputs of these shapes finds them. Only their types can be used.
    pub fn survey(&self, examples: &[Option<Example>]) -> Result<Vec<Option<Value>>> {
        let (_mode, mut outputs) = (Mode { grad: false, autocast: None }.enter(), Vec::new());
        trace::trace(|| {
            let feed = self.inputs.iter().zip(examples).map(|(port, example)| stand_in(port, example.as_ref()?));
            let constants = self.constants.iter().map(|constant| constant.value.clone()).collect();
            outputs = with_walk(self, constants, feed.collect(), &Survey, |walk| walk.where_possible(&self.body))?;
            Ok(Vec::new())
        })?;
        Ok(outputs)
    }

    /// The initializers and constants that the outputs need, by name.
    pub fn stored(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.constants.iter().map(|constant| (&*constant.name, &constant.value))
    }
}

/// Makes a traced input of the given shape. There is none if it is no tensor of numbers, or is too large to be one.
fn stand_in(port: &Port, example: &Example) -> Option<Value> {
    let mut declared = &port.ty;
    while let ValueType::Optional(inner) = declared {
        declared = inner;
    }
    let ValueType::Tensor { element, .. } = *declared else { return None };
    let (lens, names): (Vec<_>, Vec<_>) = example.iter().cloned().unzip();
    let argument = |dtype| {
        let spread =
            || Tensor::full(TensorType::scalar(dtype), 0)?.broadcast_to(lens.iter().copied().collect::<Shape>());
        trace::outside(|| spread().map(Handle::new)).and_then(|x| Ok(trace::argument(&x, &names)?.0.get())).ok()
    };
    match element {
        Element::Plain(dtype) => argument(dtype).map(Value::Tensor),
        Element::Narrow(narrow) => argument(DType::U8).map(|codes| Value::Codes(codes, narrow)),
        Element::String => None,
    }
}
