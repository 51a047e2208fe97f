//! Works out the element type that the file gives each value, and finds the nodes whose types do not agree.
//!
//! These are the file's types. What a value holds when the graph runs may be another kind of float: under autocast, in
//! a module that has been converted, or as [`super::precision`] has it.

use std::collections::HashMap;

use pelton_ir::error;

use super::{Body, Constant, Id, Node, Problem};
use crate::ops::{Constraint, Declared};
use crate::value::Element;

/// For each value its type, unless that follows from an input whose type is not declared.
pub(super) type Types = Vec<Option<Element>>;

/// Also completes what the bodies declare with the types that it finds.
pub(super) fn infer(body: &mut Body, constants: &[Constant], value_count: usize) -> (Types, Vec<Problem>) {
    let mut inference = Inference { types: vec![None; value_count], problems: Vec::new() };
    constants.iter().for_each(|constant| inference.types[constant.id] = constant.value.element().ok());
    inference.body(body, "");
    (inference.types, inference.problems)
}

struct Inference {
    types: Types,
    problems: Vec<Problem>,
}

impl Inference {
    /// `owner` is the label of the node that holds the body.
    fn body(&mut self, body: &mut Body, owner: &str) {
        self.reconcile("input", &body.inputs, &mut body.declared_inputs, owner);
        body.nodes.iter_mut().for_each(|node| self.node(node));
        self.reconcile("output", &body.outputs, &mut body.declared_outputs, owner);
    }

    fn reconcile(&mut self, side: &str, ids: &[Id], declarations: &mut [Declared], owner: &str) {
        for (&id, Declared { name, element, .. }) in ids.iter().zip(declarations) {
            if let Some((declared, actual)) = element.zip(self.types[id]).filter(|(a, b)| a != b) {
                let reason = error!(Value, "the {side} {name:?} is declared as {declared}, but is {actual}");
                self.problems.push(Problem::new(&reason, owner));
            }
            self.types[id] = self.types[id].or(*element);
            *element = self.types[id];
        }
    }

    fn node(&mut self, node: &mut Node) {
        let Node { constraints, inputs, outputs, bodies, label, .. } = node;
        let mut variables = Variables::default();
        let given = constraints.inputs.iter().zip(&*inputs);
        given.for_each(|(&constraint, id)| variables.bind(constraint, id.and_then(|id| self.types[id])));
        for body in bodies {
            let arguments = constraints.body_inputs.iter().zip(&body.inputs);
            arguments.for_each(|(&constraint, &id)| self.types[id] = variables.type_of(constraint));
            self.body(body, label);
            let results = constraints.body_outputs.iter().zip(&body.outputs);
            results.for_each(|(&constraint, &id)| variables.bind(constraint, self.types[id]));
        }
        if let Some((a, b)) = variables.conflict {
            let reason = error!(Value, "{a} and {b} are mixed where {} needs one type; add a Cast", node.op);
            // Its outputs stay without a type, so that one mistake is reported once.
            return self.problems.push(Problem::new(&reason, label));
        }
        for (&constraint, id) in constraints.outputs.iter().zip(&*outputs) {
            id.iter().for_each(|&id| self.types[id] = variables.type_of(constraint));
        }
    }
}

/// The types that the variables of one node stand for.
#[derive(Default)]
struct Variables {
    bound: HashMap<usize, Element>,
    /// The first two types that should have been one.
    conflict: Option<(Element, Element)>,
}

impl Variables {
    fn type_of(&self, constraint: Constraint) -> Option<Element> {
        match constraint {
            Constraint::Variable(variable) => self.bound.get(&variable).copied(),
            Constraint::Fixed(element) => Some(element),
            Constraint::Free => None,
        }
    }

    fn bind(&mut self, constraint: Constraint, actual: Option<Element>) {
        let Some(actual) = actual else { return };
        if let Constraint::Variable(variable) = constraint {
            self.bound.entry(variable).or_insert(actual);
        }
        let expected = self.type_of(constraint).filter(|&expected| expected != actual);
        self.conflict = self.conflict.or(expected.map(|expected| (expected, actual)));
    }
}
