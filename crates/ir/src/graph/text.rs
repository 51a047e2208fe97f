//! A graph as text, for people.

use std::fmt;

use super::{Graph, ListOp, NodeKind, Type, ValueId};
use crate::Op;

impl NodeKind {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Op(op) => op.name(),
            Self::Cond { .. } => "cond",
            Self::Loop { .. } => "loop",
            Self::List(ListOp::Empty(_)) => "list_empty",
            Self::List(ListOp::Push) => "list_push",
            Self::List(ListOp::Get) => "list_get",
            Self::List(ListOp::Len) => "list_len",
            Self::List(ListOp::Stack(_)) => "list_stack",
            Self::Measure(_) => "measure",
            Self::Callback { .. } => "host_callback",
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(ty) => write!(f, "{ty}"),
            Self::List(ty) => write!(f, "list of {ty}"),
        }
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(f, "graph", 0)
    }
}

impl Graph {
    fn write(&self, f: &mut fmt::Formatter<'_>, title: &str, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        let names = |values: &[ValueId]| joined(values, |value| format!("%{}", value.0));
        let declared = |values: &[ValueId]| joined(values, |value| format!("%{}: {}", value.0, self.type_of(value)));
        writeln!(f, "{indent}{title}({})", declared(&self.inputs))?;
        for node in &self.nodes {
            let target = match &node.kind {
                NodeKind::Measure(symbol) => symbol.to_string(),
                _ => declared(&node.outputs),
            };
            write!(f, "{indent}  {target} = {}({})", node.kind.name(), names(&node.inputs))?;
            if let NodeKind::Op(op) = &node.kind {
                write_attributes(f, op)?;
            }
            writeln!(f)?;
            if let NodeKind::Op(Op::Fused(fused)) = &node.kind {
                fused.write_steps(f, &"  ".repeat(depth + 2))?;
            }
            let regions = match &node.kind {
                NodeKind::Cond { if_true, if_false } => [("if_true", if_true), ("if_false", if_false)],
                NodeKind::Loop { condition, body } => [("condition", condition), ("body", body)],
                _ => continue,
            };
            regions.iter().try_for_each(|(title, region)| region.write(f, title, depth + 2))?;
        }
        writeln!(f, "{indent}  return {}", names(&self.outputs))
    }
}

fn joined(values: &[ValueId], text: impl Fn(ValueId) -> String) -> String {
    values.iter().copied().map(text).collect::<Vec<_>>().join(", ")
}

/// Writes what neither the name nor the result's type tells.
pub(crate) fn write_attributes(f: &mut fmt::Formatter<'_>, op: &Op) -> fmt::Result {
    if let Op::Full { value, .. } = op {
        write!(f, " {value:?}")
    } else if let Op::Composite(composite) = op {
        write!(f, " {composite:?}")
    } else if op.attributes().is_empty() {
        Ok(())
    } else {
        write!(f, " {op:?}")
    }
}
