//! Each thread continues the running reduction through one run.

use pelton_ir::{Reduction, Scalar};
use pelton_planner::kernel::{RUN, Scan, identity_of};

use super::tree::fold_into;
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

pub fn body<D: Dialect>(writer: &mut Writer<D>, Scan { reduction, source, carries, target }: &Scan) -> Body {
    let (dtype, last) = (source.dtype.widened(), source.layout.rank() - 1);
    let (lines, len) = (source.layout.select(0..last).count(), source.dims()[last]);
    let carries = carries.as_ref().map(|carries| carries.with_axis_last(0));
    let layouts: Vec<_> = [source, target].into_iter().chain(&carries).map(|view| view.layout.clone()).collect();
    let walk = writer.walk(&layouts, &(0..last).collect::<Vec<_>>(), "line");
    let mut position = |view: usize, index: &str| {
        let [offset, stride] = [layouts[view].offset, layouts[view].strides[last]].map(|it| writer.number(it));
        format!("{offset} + {} + {index} * {stride}", walk.steps(view))
    };
    let (from, to) = (position(0, "at"), position(1, "at"));
    let carry = carries.as_ref().map(|carries| (carries, position(2, "(run - 1u)")));
    let resume = carry.map(|(carries, at)| format!("if (run > 0u) {{\ntotal = {};\n}}", writer.load(carries, &at)));
    // Adding to minus zero keeps the sign of a first zero.
    let is_float_sum = *reduction == Reduction::Sum && dtype.is_float();
    let identity = if is_float_sum { Scalar::Float(-0.0) } else { identity_of(*reduction, dtype) };
    let step = fold_into::<D>("total", *reduction, "element", dtype);
    let (element, store) =
        (writer.load(source, &from), writer.store(target, &to, &D::cast("total", dtype, target.dtype)));
    let (identity, resume) = (writer.constant(&identity, dtype), resume.unwrap_or_default());
    let [line_count, end] = [lines, len].map(|value| writer.count(value));
    let text = format!(
        "let run = index / {line_count};
        let line = index - run * {line_count};
        {walk}
        var total = {identity};
        {resume}
        for (var at = run * {RUN}u; at < min((run + 1u) * {RUN}u, {end}); at++) {{
            let element = {element};
            {step}
            {store}
        }}"
    );
    writer.for_each_index(lines * len.div_ceil(RUN), 1, 64 * RUN, &text)
}
