//! Each thread continues the running reduction through one run.

use pelton_ir::{Reduction, Scalar};

use super::scalar;
use super::tree::fold_into;
use super::writer::{Main, Writer};
use crate::kernel::{RUN, Scan, identity_of};

pub fn main(writer: &mut Writer, Scan { reduction, source, carries, target }: &Scan) -> Main {
    let (dtype, last) = (source.dtype, source.layout.rank() - 1);
    let (lines, len) = (source.layout.select(0..last).count(), source.dims()[last]);
    let carries = carries.as_ref().map(|carries| carries.with_axis_last(0));
    let views: Vec<_> = [source, target].into_iter().chain(&carries).collect();
    let walk = writer.walk(&views.iter().map(|view| &view.layout).collect::<Vec<_>>(), &(0..last).collect::<Vec<_>>());
    let mut position = |view: usize, index: &str| {
        let layout = &views[view].layout;
        format!("{} + steps[{view}] + {index} * {}", writer.number(layout.offset), writer.number(layout.strides[last]))
    };
    let (from, to) = (position(0, "at"), position(1, "at"));
    let carry = carries.as_ref().map(|carries| (carries, position(2, "(run - 1u)")));
    let resume = carry.map(|(carries, at)| format!("if run > 0u {{\ntotal = {};\n}}", writer.load(carries, &at)));
    // Adding to minus zero keeps the sign of a first zero.
    let is_float_sum = *reduction == Reduction::Sum && dtype.is_float();
    let identity = if is_float_sum { Scalar::Float(-0.0) } else { identity_of(*reduction, dtype) };
    let step = fold_into("total", *reduction, "element", dtype);
    let rounded = scalar::cast("total", dtype, target.dtype);
    let (element, store) = (writer.load(source, &from), writer.store(target, &to, &rounded));
    let (identity, resume) = (writer.constant(&identity, dtype), resume.unwrap_or_default());
    let [line_count, end] = [lines, len].map(|value| writer.count(value));
    let body = format!(
        "let run = index / {line_count};
        let steps = {walk}(index - run * {line_count});
        var total = {identity};
        {resume}
        for (var at = run * {RUN}u; at < min((run + 1u) * {RUN}u, {end}); at++) {{
            let element = {element};
            {step}
            {store}
        }}"
    );
    writer.for_each_index(lines * len.div_ceil(RUN), 64 * RUN, &body)
}
