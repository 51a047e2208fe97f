//! One thread for each sorted update. The first of those with one index does the work of all.

use pelton_ir::{BinaryOp, Combine, Op};

use super::scalar;
use super::writer::{Main, Writer};
use crate::kernel::Scatter;

pub fn main(writer: &mut Writer, Scatter { combine, indices, places, updates, target }: &Scatter) -> Main {
    let (dtype, last) = (target.dtype, target.layout.rank() - 1);
    let (lines, len) = (target.layout.select(0..last).count(), indices.dims()[last]);
    let views = [indices, places, updates, target];
    let walk = writer.walk(&views.map(|view| &view.layout), &(0..last).collect::<Vec<_>>());
    let starts = [0, 1, 2, 3].map(|view| format!("{} + steps[{view}]", writer.number(views[view].layout.offset)));
    let strides = views.map(|view| writer.number(view.layout.strides[last]));
    let position = |view: usize, index: &str| format!("{} + {index} * {}", starts[view], strides[view]);
    let [first, previous, current] = ["first", "(first - 1u)", "at"].map(|at| writer.load(indices, &position(0, at)));
    let (place, update) = (writer.load(places, &position(1, "at")), writer.load(updates, &position(2, "place")));
    let destination = position(3, "destination");
    let (old, store) = (writer.load(target, &destination), writer.store(target, &destination, "total"));
    let combined = match combine {
        Combine::Replace => "update".to_owned(),
        Combine::Add => scalar::apply(&Op::Binary(BinaryOp::Add), &[("total", dtype), ("update", dtype)]),
    };
    let [line_count, end] = [lines, len].map(|value| writer.count(value));
    let body = format!(
        "let first = index / {line_count};
        let steps = {walk}(index - first * {line_count});
        let destination = {first};
        if first == 0u || {previous} != destination {{
            var total = {old};
            for (var at = first; at < {end} && {current} == destination; at++) {{
                let place = u32({place});
                let update = {update};
                total = {combined};
            }}
            {store}
        }}"
    );
    writer.for_each_index(lines * len, 128, &body)
}
