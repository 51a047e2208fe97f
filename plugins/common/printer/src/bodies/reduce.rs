//! Each thread folds a short run, and the lanes of a chunk then combine theirs in a tree.

use pelton_planner::count;
use pelton_planner::kernel::{Reduce, THREADS, Total};

use super::formula::Formula;
use super::tree::{Fold, combine, lane_loop};
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

pub fn body<D: Dialect>(writer: &mut Writer<D>, reduce: &Reduce) -> Body {
    let Reduce { map, kept, folded, lanes, run, lanes_are_adjacent, totals, results } = reduce;
    let formula = Formula::new(map.roots().chain(totals.iter().map(|(_, value)| value)), &map.dims);
    let (outer, inner) =
        (writer.walk(&formula.layouts, kept, "result"), writer.walk(&formula.layouts, folded, "index"));
    let statements = formula.after(writer, &map.stores, &[&outer, &inner]);
    let fold = |(number, (reduction, value)): (usize, &Total)| {
        Fold::new(writer, number, *reduction, &formula.name(value), value.dtype)
    };
    let folds: Vec<_> = totals.iter().enumerate().map(fold).collect();
    let (start, step): (String, String) = folds.iter().map(|fold| (&*fold.start, &*fold.step)).unzip();
    let (points, tree) = (lane_loop::<D>("first", "end", &format!("{inner}{statements}{step}")), combine(&folds));

    let ending = Formula::new(results.roots(), &results.dims);
    let place = writer.walk(&ending.layouts, &(0..=kept.len()).collect::<Vec<_>>(), "task");
    let finish = ending.after(writer, &results.stores, &[&place]);

    let (tasks, slots, steps) = (count(&results.dims), THREADS / lanes, run * formula.steps());
    let (lane_step, slot_step) = if *lanes_are_adjacent { (1, *lanes) } else { (slots, 1) };
    let (workgroups, len) = (tasks.div_ceil(slots), folded.iter().map(|&axis| map.dims[axis]).product());
    let [results, len, tasks, span, lanes, slots, lane_step, slot_step] =
        [count(&results.dims[1..]), len, tasks, lanes * run, *lanes, slots, lane_step, slot_step]
            .map(|it| writer.count(it));
    let text = format!(
        "let lanes = {lanes};
        let lane_step = {lane_step};
        let lane = (thread >> countTrailingZeros(lane_step)) & (lanes - 1u);
        let task = group * {slots} + ((thread >> countTrailingZeros({slot_step})) & ({slots} - 1u));
        {start}
        if (task < {tasks}) {{
            let chunk = task / {results};
            let result = task - chunk * {results};
            let first = min(chunk * {span}, {len});
            let end = min(first + {span}, {len});
            {outer}
            {points}
        }}
        {tree}
        if (task < {tasks} && lane == 0u) {{
            {place}
            {finish}
        }}"
    );
    Body { text, threads: THREADS, workgroups, steps }
}
