//! The operators. Each reads its attributes once, at loading, and gives a function from its inputs to its outputs.

mod activation;
mod arithmetic;
mod attention;
mod attributes;
mod call;
mod cast;
mod composed;
mod constraints;
mod control;
mod convolution;
mod creation;
mod dequantize;
mod detection;
mod gather;
mod gguf;
mod integer_conv;
mod limits;
mod loss;
mod microsoft;
mod movement;
mod moving;
mod normalization;
mod packing;
mod pooling;
mod product;
mod qdq;
mod quantized;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod retired;
mod sampling;
mod scatter;
mod sequence;
mod shape;
mod signal;
mod sizes;
mod sliding;
mod sorting;
mod straight_through;
mod text;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use pelton_ir::{Error, Result, ensure, error};
use pelton_ops::table::{Attribute, Operation};

pub(crate) use self::attributes::{Attributes, Signature};
pub(crate) use self::call::{Call, Declared, Lowering};
pub(crate) use self::cast::cast_to_float32;
pub(crate) use self::constraints::{Constraint, Constraints};
pub(crate) use self::creation::constant;
use crate::file::proto::OperatorSetId;

pub const NEWEST_OPSET: i64 = 29;
const MICROSOFT: &str = "com.microsoft";

const STANDARD: &[&[Operator]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    arithmetic::UNARY_OPERATORS,
    attention::OPERATORS,
    cast::OPERATORS,
    control::OPERATORS,
    convolution::OPERATORS,
    creation::OPERATORS,
    detection::OPERATORS,
    gather::OPERATORS,
    gguf::OPERATORS,
    loss::OPERATORS,
    movement::OPERATORS,
    normalization::OPERATORS,
    packing::OPERATORS,
    pooling::OPERATORS,
    product::OPERATORS,
    quantized::OPERATORS,
    integer_conv::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduction::OPERATORS,
    resize::OPERATORS,
    retired::OPERATORS,
    sampling::OPERATORS,
    scatter::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    sorting::OPERATORS,
    text::OPERATORS,
];

/// Every operator, by its domain and its name. The name of the default domain is empty.
static OPERATORS: LazyLock<HashMap<(&str, &str), Operator>> = LazyLock::new(|| {
    let standard = STANDARD.concat().into_iter().chain(composed::operators()).map(|operator| ("", operator));
    let microsoft = microsoft::TABLES.concat().into_iter().map(|operator| (MICROSOFT, operator));
    standard.chain(microsoft).map(|(domain, operator)| ((domain, operator.name), operator)).collect()
});

/// Stands for no limit on the number of inputs or outputs.
pub(crate) const ANY: usize = usize::MAX;

#[derive(Clone)]
pub(crate) struct Operator {
    pub name: &'static str,
    inputs: RangeInclusive<usize>,
    most_outputs: usize,
    reader: Reader,
}

/// How an operator's attributes become a function of its inputs.
#[derive(Clone, Copy)]
enum Reader {
    Own(fn(&Attributes<'_>) -> Lowering),
    Composed(&'static Operation, &'static [Attribute]),
}

pub(crate) const fn op(
    name: &'static str,
    inputs: RangeInclusive<usize>,
    read: fn(&Attributes<'_>) -> Lowering,
) -> Operator {
    Operator { name, inputs, most_outputs: 1, reader: Reader::Own(read) }
}

impl Operator {
    const fn giving(self, most_outputs: usize) -> Self {
        Self { most_outputs, ..self }
    }

    fn read(&self, attributes: &Attributes<'_>) -> Lowering {
        match self.reader {
            Reader::Own(read) => read(attributes),
            Reader::Composed(operation, numbers) => composed::read(operation, numbers, attributes),
        }
    }

    /// Reads a node's attributes. If that fails, the errors list all that is wrong with the node.
    pub fn build(&self, attributes: Attributes<'_>) -> Result<Lowering, Vec<Error>> {
        let (inputs, outputs) = (attributes.input_count(), attributes.output_count());
        attributes.require(self.inputs.contains(&inputs), format_args!("{} cannot have {inputs} inputs", self.name));
        attributes.require(outputs <= self.most_outputs, format_args!("{} cannot have {outputs} outputs", self.name));
        let (lowering, errors) = (self.read(&attributes), attributes.finish());
        if errors.is_empty() {
            Ok(straight_through::in_arithmetic(self.name, qdq::on_bytes(self.name, lowering)))
        } else {
            Err(errors)
        }
    }
}

pub(crate) fn canonical_domain(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

fn qualified(domain: &str, name: &str) -> String {
    if domain.is_empty() { name.into() } else { format!("{domain}.{name}") }
}

pub(crate) fn find<'a>(domain: &'a str, name: &'a str) -> Result<&'a Operator> {
    let found = OPERATORS.get(&(domain, name));
    found.ok_or_else(|| error!(Unsupported, "the operator {} is not supported", qualified(domain, name).escape_debug()))
}

/// The version of a domain that its nodes follow.
pub(crate) fn opset(domain: &str, imports: &[OperatorSetId]) -> Result<i64> {
    let newest = match domain {
        "" => NEWEST_OPSET,
        MICROSOFT => 1,
        _ => return Ok(0),
    };
    let imported = imports.iter().filter(|import| canonical_domain(import.domain()) == domain);
    let version = imported.map(OperatorSetId::version).max().or((!domain.is_empty()).then_some(newest));
    let version = version.ok_or_else(|| error!(Value, "the model imports no opset of the default domain"))?;
    ensure!((1..=newest).contains(&version), Unsupported, "opset {version} is not supported; the newest is {newest}");
    Ok(version)
}

/// Lists the operators, each with its domain in front, unless that is the default one.
pub fn operator_names() -> Vec<String> {
    let mut names: Vec<_> = OPERATORS.keys().map(|(domain, name)| qualified(domain, name)).collect();
    names.sort();
    names
}

/// What nearly every file of operators uses.
mod prelude {
    pub use pelton_ops::prelude::*;

    pub(crate) use super::call::{one, several, values};
    pub(crate) use super::{ANY, Attributes, Call, Lowering, Operator, op};
    pub use crate::value::{Element, Value};
}
