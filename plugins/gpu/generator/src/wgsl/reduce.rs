//! Each thread folds a short run, and the lanes of a chunk then combine theirs in a tree.

use super::formula::Formula;
use super::scalar;
use super::tree::{Fold, combine};
use super::writer::{Main, Writer};
use crate::kernel::{RUN, Reduce, THREADS, Total};

pub fn main(writer: &mut Writer, reduce: &Reduce) -> Main {
    let Reduce { map, kept, folded, lanes, lanes_are_adjacent, totals } = reduce;
    let formula = Formula::new(reduce.roots(), &map.dims);
    let layouts: Vec<_> = formula.layouts.iter().collect();
    let (walk_kept, walk_folded) = (writer.walk(&layouts, kept), writer.walk(&layouts, folded));
    let targets: Vec<_> = totals.iter().map(|total| &total.target.layout).collect();
    let walk_targets = writer.walk(&targets, &(1..=kept.len()).collect::<Vec<_>>());
    let statements = formula.statements(writer, &map.stores, |layout| format!("outer[{layout}] + inner[{layout}]"));

    let (mut folds, mut finish) = (Vec::new(), String::new());
    for (number, Total { reduction, value, target }) in totals.iter().enumerate() {
        let fold = Fold::new(writer, number, *reduction, &formula.name(value), value.dtype);
        let (offset, stride) = (writer.number(target.layout.offset), writer.number(target.layout.strides[0]));
        let rounded = scalar::cast(&fold.total, value.dtype, target.dtype);
        finish += &writer.store(target, &format!("{offset} + chunk * {stride} + steps[{number}]"), &rounded);
        folds.push(fold);
    }
    let (start, step): (String, String) = folds.iter().map(|fold| (&*fold.start, &*fold.step)).unzip();
    let tree = combine(&folds);

    let count = |axes: &[usize]| axes.iter().map(|&axis| map.dims[axis]).product::<usize>();
    let (results, len, slots) = (count(kept), count(folded), THREADS / lanes);
    let (lane_step, slot_step) = if *lanes_are_adjacent { (1, *lanes) } else { (slots, 1) };
    let tasks = results * len.div_ceil(lanes * RUN);
    let workgroups = tasks.div_ceil(slots);
    let [results, len, tasks, lanes, slots, lane_step, slot_step] =
        [results, len, tasks, *lanes, slots, lane_step, slot_step].map(|value| writer.count(value));
    let body = format!(
        "let lanes = {lanes};
        let lane_step = {lane_step};
        let lane = (thread / lane_step) & (lanes - 1u);
        let task = group * {slots} + ((thread / {slot_step}) & ({slots} - 1u));
        let chunk = task / {results};
        let result = task - chunk * {results};
        {start}
        if task < {tasks} {{
            let outer = {walk_kept}(result);
            let end = min((chunk + 1u) * lanes * {RUN}u, {len});
            for (var index = chunk * lanes * {RUN}u + lane; index < end; index += lanes) {{
                let inner = {walk_folded}(index);
                {statements}
                {step}
            }}
        }}
        {tree}
        if task < {tasks} && lane == 0u {{
            let steps = {walk_targets}(result);
            {finish}
        }}"
    );
    Main { body, threads: THREADS, workgroups, steps: RUN * formula.steps() }
}
