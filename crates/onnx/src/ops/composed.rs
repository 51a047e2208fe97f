//! The operators that are a composed operation as it stands. Their rows are in the `ops` crate, beside the formulas.

use pelton_ops::table::{Argument, Attribute, Operation};

use super::Reader;
use super::prelude::*;

pub fn operators() -> impl Iterator<Item = Operator> {
    pelton_ops::operations().filter_map(|operation| {
        let (name, attributes) = operation.onnx?;
        let (inputs, reader) = (operation.parameters.len() - attributes.len(), Reader::Composed(operation, attributes));
        Some(Operator { name, inputs: inputs..=inputs, most_outputs: 1, reader })
    })
}

pub fn read(operation: &'static Operation, attributes: &[Attribute], a: &Attributes<'_>) -> Lowering {
    let number = |attribute: &Attribute| match *attribute {
        Attribute::Float(name, default) => Some(a.float_or(name, default).into()),
        Attribute::Int(name, default) => Some(a.int_or(name, default).into()),
    };
    let numbers: Vec<Option<Operand<'static>>> = attributes.iter().map(number).collect();
    several(move |c| {
        let inputs: Vec<Option<Operand<'static>>> = c.tensors()?.into_iter().map(|x| Some(x.into())).collect();
        let arguments: Vec<_> = inputs.iter().chain(&numbers).map(|argument| argument as &dyn Argument).collect();
        Ok(operation.call(&arguments)?.into_iter().flatten().collect())
    })
}
