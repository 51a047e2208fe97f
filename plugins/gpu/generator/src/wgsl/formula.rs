//! Expressions as statements, one for each value.

use std::collections::HashMap;

use pelton_ir::{CompareOp, DType, Op};

use super::scalar::{self, random_parameters, type_name};
use super::writer::Writer;
use crate::expr::{Expr, Node, Term};
use crate::kernel::Store;
use crate::{Layout, View};

pub struct Formula<'a> {
    values: Vec<&'a Expr>,
    numbers: HashMap<*const Node, usize>,
    /// Those of its positions, in order, broadcast to the grid.
    pub layouts: Vec<Layout>,
}

impl<'a> Formula<'a> {
    pub fn new(roots: impl Iterator<Item = &'a Expr>, grid: &[usize]) -> Self {
        let values = Expr::in_order(roots);
        let numbers = values.iter().map(|value| value.identity()).zip(0..).collect();
        let layout = |value: &&Expr| match &value.term {
            Term::Position(layout) => Some(layout.broadcast(grid)),
            _ => None,
        };
        Self { layouts: values.iter().filter_map(layout).collect(), values, numbers }
    }

    /// A rough count of its arithmetic, in which memory and library functions weigh more than a multiplication.
    pub fn steps(&self) -> usize {
        16 * self.values.len()
    }

    pub fn name(&self, value: &Expr) -> String {
        format!("v{}", self.numbers[&value.identity()])
    }

    /// Computes all values and makes the stores. `steps` gives the distance from a layout's offset, by its number.
    pub fn statements(&self, writer: &mut Writer, stores: &[Store], steps: impl Fn(usize) -> String) -> String {
        let (mut text, mut positions) = (String::new(), 0);
        for value in &self.values {
            let (name, operands) = (self.name(value), value.operands.iter().map(|operand| self.name(operand)));
            let operands: Vec<_> = operands.collect();
            let expression = match &value.term {
                Term::Number(number) => writer.constant(number, value.dtype),
                Term::Position(layout) => {
                    positions += 1;
                    format!("{} + {}", writer.number(layout.offset), steps(positions - 1))
                }
                Term::Element(view) => writer.load(view, &operands[0]),
                Term::Apply(op) => {
                    let typed = operands.iter().zip(&value.operands).map(|(name, operand)| (&**name, operand.dtype));
                    scalar::apply(op, &typed.collect::<Vec<_>>())
                }
                &Term::Random(distribution) => {
                    let names = ["first", "second"].map(|which| format!("{name}_{which}"));
                    for (name, bits) in names.iter().zip(random_parameters(distribution, value.dtype)) {
                        text += &format!("let {name} = {};\n", writer.bits(bits, DType::U64));
                    }
                    let [key, offset, position] = [0, 1, 2].map(|operand| &*operands[operand]);
                    scalar::sample(distribution, value.dtype, [key, offset, position, &names[0], &names[1]])
                }
                Term::RowTotal(number) => format!("total{number}"),
                Term::Place(sorted) => format!("{}({})", bisection(writer, sorted), operands.join(", ")),
            };
            text += &format!("let {name}: {} = {expression};\n", type_name(value.dtype));
        }
        for Store { target, position, value } in stores {
            text += &writer.store(target, &self.name(position), &self.name(value));
        }
        text
    }
}

/// Declares the function for a [`Term::Place`].
fn bisection(writer: &mut Writer, sorted: &View) -> String {
    let (dtype, ty) = (sorted.dtype, type_name(sorted.dtype));
    let less = scalar::apply(&Op::Compare(CompareOp::Lt), &[("a", dtype), ("b", dtype)]);
    let [a_is_nan, b_is_nan] = ["a", "b"].map(|variable| scalar::is_nan(variable, dtype));
    let precedes = writer.declare("precedes", |name| {
        format!("fn {name}(a: {ty}, b: {ty}) -> bool {{\nreturn ({less}) != 0u || (({b_is_nan}) && !({a_is_nan}));\n}}")
    });
    let stride = writer.number(sorted.layout.strides[sorted.layout.rank() - 1]);
    let element = writer.load(sorted, &format!("start + middle * {stride}"));
    writer.declare("place", |name| {
        format!(
            "fn {name}(start: u32, len: u32, value: {ty}, after_equals: u32) -> u32 {{
                var low = 0u;
                var high = len;
                while low < high {{
                    let middle = (low + high) >> 1u;
                    let element = {element};
                    let is_before = select({precedes}(element, value), !{precedes}(value, element), after_equals != 0u);
                    low = select(low, middle + 1u, is_before);
                    high = select(middle, high, is_before);
                }}
                return low;
            }}"
        )
    })
}
