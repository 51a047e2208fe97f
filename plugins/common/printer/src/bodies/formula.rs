//! Expressions as statements, one for each value.

use std::collections::HashMap;

use pelton_ir::{CompareOp, DType, Op};
use pelton_planner::expr::{Expr, Node, Term};
use pelton_planner::kernel::Store;
use pelton_planner::{Layout, View};

use crate::dialect::{Dialect, random_parameters};
use crate::writer::{Walk, Writer};

pub struct Formula<'a> {
    values: Vec<&'a Expr>,
    numbers: HashMap<*const Node, usize>,
    /// Those of its positions, in order, broadcast to the grid.
    pub layouts: Vec<Layout>,
}

impl<'a> Formula<'a> {
    pub fn new(roots: impl IntoIterator<Item = &'a Expr>, grid: &[usize]) -> Self {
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

    /// The statements at the point that these walks together lead to.
    pub fn after<D: Dialect>(&self, writer: &mut Writer<D>, stores: &[Store], walks: &[&Walk]) -> String {
        self.statements(writer, stores, |layout| {
            walks.iter().map(|it| it.steps(layout)).collect::<Vec<_>>().join(" + ")
        })
    }

    /// Computes all values and makes the stores. `steps` gives the distance from a layout's offset, by its number. The
    /// totals are the variables `total0`, `total1` and so on.
    pub fn statements<D: Dialect>(
        &self,
        writer: &mut Writer<D>,
        stores: &[Store],
        steps: impl Fn(usize) -> String,
    ) -> String {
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
                    D::apply(op, &typed.collect::<Vec<_>>())
                }
                &Term::Random(distribution) => {
                    let names = ["first", "second"].map(|which| format!("{name}_{which}"));
                    for (name, bits) in names.iter().zip(random_parameters(distribution, value.dtype)) {
                        text += &format!("let {name} = {};\n", writer.bits(bits, DType::U64));
                    }
                    D::sample(
                        distribution,
                        value.dtype,
                        [&operands[0], &operands[1], &operands[2], &names[0], &names[1]],
                    )
                }
                Term::Total(number) => format!("total{number}"),
                Term::Place(sorted) => {
                    text += &bisection(writer, sorted, &name, &operands);
                    format!("{name}_low")
                }
            };
            text += &format!("let {name} = {}({expression});\n", D::type_name(value.dtype));
        }
        for Store { target, position, value } in stores {
            text += &writer.store(target, &self.name(position), &self.name(value));
        }
        text
    }
}

/// The statements for a [`Term::Place`], which leave it in `<name>_low`.
fn bisection<D: Dialect>(writer: &mut Writer<D>, sorted: &View, name: &str, operands: &[String]) -> String {
    let [start, len, value, after_equals] = operands else { unreachable!("a search has four operands") };
    let compare = |op, a: &str, b: &str| D::apply(&Op::Compare(op), &[(a, sorted.dtype), (b, sorted.dtype)]);
    let precedes = |a: &str, b: &str| {
        format!(
            "({} | ({} & {}))",
            compare(CompareOp::Lt, a, b),
            compare(CompareOp::Ne, b, b),
            compare(CompareOp::Eq, a, a)
        )
    };
    let (is_less, is_greater) = (precedes("element", value), precedes(value, "element"));
    let stride = writer.number(sorted.layout.strides[sorted.layout.rank() - 1]);
    let element = writer.load(sorted, &format!("{start} + middle * {stride}"));
    format!(
        "var {name}_low = 0u;
        var {name}_high = {len};
        while ({name}_low < {name}_high) {{
            let middle = ({name}_low + {name}_high) >> 1u;
            let element = {element};
            let is_before = select({is_less} != 0u, {is_greater} == 0u, {after_equals} != 0u);
            {name}_low = select({name}_low, middle + 1u, is_before);
            {name}_high = select(middle, {name}_high, is_before);
        }}\n"
    )
}
