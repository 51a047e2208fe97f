//! One thread for each sorted update. The first of those with one index does the work of all.

use pelton_ir::{Combine, Reduction};
use pelton_planner::kernel::Scatter;

use super::tree::fold_into;
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

pub fn body<D: Dialect>(
    writer: &mut Writer<D>,
    Scatter { combine, indices, places, updates, target }: &Scatter,
) -> Body {
    let (wide, last) = (target.dtype.widened(), target.layout.rank() - 1);
    let (lines, len) = (target.layout.select(0..last).count(), indices.dims()[last]);
    let layouts = [indices, places, updates, target].map(|view| view.layout.clone());
    let walk = writer.walk(&layouts, &(0..last).collect::<Vec<_>>(), "line");
    let starts = [0, 1, 2, 3].map(|view| format!("{} + {}", writer.number(layouts[view].offset), walk.steps(view)));
    let strides = layouts.map(|layout| writer.number(layout.strides[last]));
    let position = |view: usize, index: &str| format!("{} + {index} * {}", starts[view], strides[view]);
    let [first, previous, current] = ["first", "(first - 1u)", "at"].map(|at| writer.load(indices, &position(0, at)));
    let (place, update) = (writer.load(places, &position(1, "at")), writer.load(updates, &position(2, "place")));
    let destination = position(3, "destination");
    let old = writer.load(target, &destination);
    let store = writer.store(target, &destination, &D::cast("total", wide, target.dtype));
    let combined = match combine {
        Combine::Replace => "total = update;".to_owned(),
        Combine::Add => fold_into::<D>("total", Reduction::Sum, "update", wide),
    };
    let [line_count, end] = [lines, len].map(|value| writer.count(value));
    let text = format!(
        "let first = index / {line_count};
        let line = index - first * {line_count};
        {walk}
        let destination = {first};
        if (first == 0u || {previous} != destination) {{
            var total = {old};
            for (var at = first; at < {end} && {current} == destination; at++) {{
                let place = u32({place});
                let update = {update};
                {combined}
            }}
            {store}
        }}"
    );
    writer.for_each_index(lines * len, 1, 128, &text)
}
