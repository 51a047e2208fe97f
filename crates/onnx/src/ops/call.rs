//! One application of an operator.

use pelton_ir::{Result, Size, ensure, error};
use pelton_tensor::{Tensor, trace};

use super::moving::Data;
use crate::graph::Context;
use crate::value::{Element, Value};

pub type Lowering = Box<dyn Fn(&Call<'_>) -> Result<Vec<Value>> + Send + Sync>;

pub fn values(lower: impl Fn(&Call<'_>) -> Result<Vec<Value>> + Send + Sync + 'static) -> Lowering {
    Box::new(lower)
}

pub fn several(lower: impl Fn(&Call<'_>) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Lowering {
    Box::new(move |call| Ok(lower(call)?.into_iter().map(Value::Tensor).collect()))
}

pub fn one<T: Into<Value>>(lower: impl Fn(&Call<'_>) -> Result<T> + Send + Sync + 'static) -> Lowering {
    Box::new(move |call| Ok(vec![lower(call)?.into()]))
}

/// What a graph declares of one of its inputs or outputs.
#[derive(Default)]
pub struct Declared {
    pub name: String,
    /// The element type. Where the file declares none, it is the one that follows from the nodes.
    pub element: Option<Element>,
    /// The length of each axis, if that is fixed.
    pub lens: Option<Vec<Option<i64>>>,
}

pub struct Call<'a> {
    /// An input that the node leaves out is None.
    pub inputs: Vec<Option<Value>>,
    pub context: &'a Context<'a>,
}

impl<'a> Call<'a> {
    pub fn new(inputs: Vec<Option<Value>>, context: &'a Context<'a>) -> Self {
        Self { inputs, context }
    }

    /// Gives the same call, with what `change` makes of each input that `is_chosen` picks.
    pub fn with_changed(&self, is_chosen: Data, mut change: impl FnMut(&Value) -> Result<Tensor>) -> Result<Self> {
        let changed = |(at, input): (usize, &Option<Value>)| match input {
            Some(value) if is_chosen(at) => Ok(Some(change(value)?.into())),
            _ => Ok(input.clone()),
        };
        Ok(Self::new(self.inputs.iter().enumerate().map(changed).collect::<Result<_>>()?, self.context))
    }

    pub fn get(&self, input: usize) -> Option<&Value> {
        self.inputs.get(input)?.as_ref()
    }

    /// Some optional inputs can also be left out by giving a tensor with no elements.
    pub fn unless_empty(&self, input: usize) -> Option<&Value> {
        self.get(input).filter(|value| value.shape().is_ok_and(|shape| shape.element_count() != Size::ZERO))
    }

    pub fn value(&self, input: usize) -> Result<&Value> {
        self.get(input).ok_or_else(|| error!(Value, "input {input} is missing"))
    }

    pub fn values_from(&self, first: usize) -> Result<Vec<Value>> {
        (first..self.inputs.len()).map(|input| self.value(input).cloned()).collect()
    }

    /// Applies `read` to an input, unless the node leaves that out.
    pub fn maybe<T>(&self, input: usize, read: fn(&Self, usize) -> Result<T>) -> Result<Option<T>> {
        self.get(input).map(|_| read(self, input)).transpose()
    }

    pub fn tensor(&self, input: usize) -> Result<Tensor> {
        self.value(input)?.tensor()
    }

    pub fn optional(&self, input: usize) -> Result<Option<Tensor>> {
        self.maybe(input, Self::tensor)
    }

    pub fn tensors(&self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len()).map(|input| self.tensor(input)).collect()
    }

    pub fn sizes(&self, input: usize) -> Result<Vec<Size>> {
        self.value(input)?.sizes()
    }

    pub fn size(&self, input: usize) -> Result<Size> {
        only(self.sizes(input)?, input)
    }

    /// Reads integers that shape the graph itself, such as axes.
    pub fn ints(&self, input: usize) -> Result<Vec<i64>> {
        match self.value(input)? {
            Value::Sizes(table, _) => table.items().iter().map(trace::specialize).collect(),
            value => self.known(input).and_then(|known| value.list_len().and_then(|_| known.to_vec())),
        }
    }

    pub fn int(&self, input: usize) -> Result<i64> {
        only(self.ints(input)?, input)
    }

    /// Reads an input that must have a value now, even in a trace.
    pub fn known(&self, input: usize) -> Result<Tensor> {
        let tensor = self.tensor(input)?;
        ensure!(!tensor.is_traced(), Unsupported, "cannot be compiled, since input {input} depends on data");
        Ok(tensor)
    }

    /// Integers that were an attribute in older opsets, and are an input in newer ones.
    pub fn ints_or(&self, input: usize, attribute: &Option<Vec<i64>>) -> Result<Option<Vec<i64>>> {
        Ok(self.maybe(input, Self::ints)?.or_else(|| attribute.clone()))
    }
}

fn only<T>(mut items: Vec<T>, input: usize) -> Result<T> {
    ensure!(items.len() == 1, Value, "input {input} must have one element, not {}", items.len());
    Ok(items.remove(0))
}
