//! The body of each kind of kernel, for any dialect.

mod attention;
mod formula;
mod map;
mod product;
mod reduce;
mod rows;
mod scan;
mod scatter;
mod tile;
mod tree;

use pelton_planner::expr::Expr;
use pelton_planner::kernel::Kernel;

use self::formula::Formula;
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

/// The kernel does nothing if the guard is true.
pub fn body<D: Dialect>(writer: &mut Writer<D>, kernel: &Kernel, guard: Option<&Expr>) -> Body {
    let mut body = match kernel {
        Kernel::Map(map) => map::body(writer, map),
        Kernel::Reduce(reduce) => reduce::body(writer, reduce),
        Kernel::Rows(rows) => rows::body(writer, rows),
        Kernel::Scan(scan) => scan::body(writer, scan),
        Kernel::Scatter(scatter) => scatter::body(writer, scatter),
        Kernel::Product(product) => product::body(writer, product),
        Kernel::Attention(attention) => attention::body(writer, attention),
    };
    if let Some(guard) = guard {
        let formula = Formula::new([guard], &[]);
        let statements = formula.statements(writer, &[], |_| "0u".into());
        body.text = format!("{{\n{statements}if ({} != 0u) {{\nreturn;\n}}\n}}\n{}", formula.name(guard), body.text);
    }
    body
}
