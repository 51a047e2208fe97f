//! A node's attributes. Reading never fails: what is wrong is noted, and so is each attribute that nobody has read.

use std::cell::{Cell, RefCell};
use std::fmt::Display;

use pelton_ir::{DType, Error, Result, error};

use crate::file::File;
use crate::file::proto::{AttributeProto, kind, lossy};
use crate::value::{Element, Value};

/// A subgraph of the node.
#[derive(Clone, Copy, Default)]
pub struct Signature {
    pub position: usize,
    pub inputs: usize,
    pub outputs: usize,
}

pub struct Attributes<'a> {
    pub opset: i64,
    file: &'a File,
    /// Each attribute has its name, its message, and whether it has been read.
    given: Vec<(&'a str, &'a AttributeProto, Cell<bool>)>,
    graphs: Vec<(&'a str, Signature)>,
    /// Whether each input of the node is given.
    inputs: Vec<bool>,
    /// Whether each output of the node has a name.
    outputs: Vec<bool>,
    errors: RefCell<Vec<Error>>,
}

impl<'a> Attributes<'a> {
    pub(crate) fn new(
        file: &'a File,
        opset: i64,
        given: Vec<(&'a str, &'a AttributeProto)>,
        graphs: Vec<(&'a str, Signature)>,
        inputs: Vec<bool>,
        outputs: Vec<bool>,
    ) -> Self {
        let given = given.into_iter().map(|(name, attribute)| (name, attribute, Cell::new(false))).collect();
        Self { opset, file, given, graphs, inputs, outputs, errors: RefCell::default() }
    }

    pub(crate) fn finish(self) -> Vec<Error> {
        let unread = self.given.iter().filter(|(_, _, is_read)| !is_read.get());
        let unread = unread.map(|(name, ..)| error!(Unsupported, "the attribute {name:?} is not supported"));
        self.errors.take().into_iter().chain(unread).collect()
    }

    /// Inputs that are left out but keep their place count too.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    pub fn has_input(&self, input: usize) -> bool {
        self.inputs.get(input) == Some(&true)
    }

    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    pub fn has_output(&self, output: usize) -> bool {
        self.outputs.get(output) == Some(&true)
    }

    /// Notes that the node is invalid, unless the condition holds.
    pub fn require(&self, condition: bool, reason: impl Display) {
        self.errors.borrow_mut().extend((!condition).then(|| error!(Value, "{reason}")));
    }

    /// Notes that the node needs something that Pelton lacks, unless the condition holds.
    pub fn support(&self, condition: bool, what: impl Display) {
        self.errors.borrow_mut().extend((!condition).then(|| error!(Unsupported, "{what} is not supported")));
    }

    pub fn refuse_input(&self, input: usize, name: &str) {
        self.support(!self.has_input(input), format_args!("the input {name:?}"));
    }

    pub fn refuse_flag(&self, name: &str) {
        self.support(!self.flag(name), format_args!("the attribute {name:?} with a value other than 0"));
    }

    pub fn checked<T>(&self, name: &str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.errors.borrow_mut().push(error.within(&format!("the attribute {name:?}")))).ok()
    }

    pub fn required<T: Default>(&self, name: &str, read: fn(&Self, &str) -> Option<T>) -> T {
        self.require(self.has(name), format_args!("the attribute {name:?} is missing"));
        read(self, name).unwrap_or_default()
    }

    pub fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    /// For an attribute that has no bearing on the results, such as a hint for tuning.
    pub fn accept(&self, name: &str) {
        self.given.iter().filter(|(own, ..)| *own == name).for_each(|(_, _, is_read)| is_read.set(true));
    }

    fn get(&self, name: &str, expected: i32, what: &str) -> Option<&'a AttributeProto> {
        let (_, attribute, is_read) = self.given.iter().find(|(own, ..)| *own == name)?;
        is_read.set(true);
        self.require(attribute.kind() == expected, format_args!("the attribute {name:?} must be {what}"));
        (attribute.kind() == expected).then_some(attribute)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        self.get(name, kind::INT, "an integer").map(AttributeProto::i)
    }

    pub fn int_or(&self, name: &str, default: i64) -> i64 {
        self.int(name).unwrap_or(default)
    }

    /// Reads an integer from 1 up to what int32 holds.
    pub fn count(&self, name: &str) -> Option<usize> {
        self.int(name).map(|count| self.bounded(name, count, 1))
    }

    fn bounded(&self, name: &str, number: i64, least: i64) -> usize {
        let bounded = number.clamp(least, i32::MAX.into());
        self.require(number == bounded, format_args!("the attribute {name:?} cannot be {number}"));
        bounded as usize
    }

    pub fn flag(&self, name: &str) -> bool {
        self.flag_or(name, false)
    }

    pub fn flag_or(&self, name: &str, default: bool) -> bool {
        self.int(name).map_or(default, |flag| flag != 0)
    }

    pub fn float(&self, name: &str) -> Option<f64> {
        self.get(name, kind::FLOAT, "a float").map(|attribute| attribute.f().into())
    }

    pub fn float_or(&self, name: &str, default: f32) -> f64 {
        self.float(name).unwrap_or(default.into())
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.get(name, kind::INTS, "a list of integers").map(|attribute| attribute.ints.clone())
    }

    /// Reads integers from `least` up to what int32 holds.
    pub fn counts(&self, name: &str, least: i64) -> Option<Vec<usize>> {
        self.ints(name).map(|numbers| numbers.into_iter().map(|number| self.bounded(name, number, least)).collect())
    }

    pub fn floats(&self, name: &str) -> Option<Vec<f64>> {
        self.get(name, kind::FLOATS, "a list of floats").map(|list| list.floats.iter().map(|&x| x.into()).collect())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name, kind::STRING, "a string").map(|attribute| lossy(attribute.s()))
    }

    pub fn texts(&self, name: &str) -> Option<Vec<String>> {
        self.get(name, kind::STRINGS, "a list of strings").map(|list| list.strings.iter().map(|s| lossy(s)).collect())
    }

    /// Reads a string that names one of the choices, of which the first is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> T {
        let Some(text) = self.text(name) else { return choices[0].1 };
        let found = choices.iter().find(|(known, _)| *known == text);
        self.support(found.is_some(), format_args!("the attribute {name:?} with the value {text:?}"));
        found.unwrap_or(&choices[0]).1
    }

    pub fn element(&self, name: &str) -> Option<Element> {
        self.checked(name, Element::from_code(self.int(name).filter(|&code| code != 0)?))
    }

    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.checked(name, self.element(name)?.dtype())
    }

    /// Gives an attribute without checking its kind or marking it as read.
    pub(super) fn peek(&self, name: &str) -> Option<&'a AttributeProto> {
        self.given.iter().find(|(own, ..)| *own == name).map(|(_, attribute, _)| *attribute)
    }

    /// The element type that an attribute is the number of, or that it holds a tensor of.
    pub(super) fn type_named_by(&self, name: &str) -> Option<Element> {
        let attribute = self.peek(name)?;
        Element::from_code(attribute.t.as_ref().map_or(attribute.i(), |tensor| tensor.data_type().into())).ok()
    }

    /// Reads a tensor, and gives it with its site in the file.
    pub fn stored(&self, name: &str) -> Option<(Result<Value>, usize)> {
        let site = match name {
            "sparse_value" => {
                self.file.site(self.get(name, kind::SPARSE_TENSOR, "a sparse tensor")?.sparse_tensor.as_deref()?)
            }
            _ => self.file.site(self.get(name, kind::TENSOR, "a tensor")?.t.as_deref()?),
        };
        Some((self.file.stored[site].clone(), site))
    }

    pub fn graph(&self, name: &str) -> Signature {
        let found = self.get(name, kind::GRAPH, "a graph").and(self.graphs.iter().find(|(own, _)| *own == name));
        self.require(found.is_some(), format_args!("the graph {name:?} is missing"));
        found.map(|(_, signature)| *signature).unwrap_or_default()
    }
}
