//! The lanes of a row pass over it once for each total, and once more to store.

use pelton_planner::count;
use pelton_planner::kernel::{Rows, Store, THREADS};

use super::formula::Formula;
use super::tree::{Fold, combine, lane_loop};
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

pub fn body<D: Dialect>(writer: &mut Writer<D>, Rows { map, totals, row_stores, lanes }: &Rows) -> Body {
    let (last, mut passes) = (map.dims.len() - 1, String::new());
    let (rows, len) = (count(&map.dims[..last]), map.dims[last]);
    let [row_count, end] = [rows, len].map(|value| writer.count(value));
    let mut steps = 0;
    let mut pass = |writer: &mut Writer<D>, formula: &Formula<'_>, stores: &[Store], end: &str, more: &str| {
        steps += formula.steps() * len.div_ceil(*lanes);
        let outer = writer.walk(&formula.layouts, &(0..last).collect::<Vec<_>>(), "row");
        let inner = writer.walk(&formula.layouts, &[last], "index");
        let statements = formula.after(writer, stores, &[&outer, &inner]);
        format!(
            "if (row < {row_count}) {{\n{outer}{}\n}}\n",
            lane_loop::<D>("0u", end, &format!("{inner}{statements}{more}"))
        )
    };
    for (number, (reduction, value)) in totals.iter().enumerate() {
        let formula = Formula::new([value], &map.dims);
        let fold = Fold::new(writer, number, *reduction, &formula.name(value), value.dtype);
        let Fold { total, shared, start, step, .. } = &fold;
        let (gather, tree) = (pass(writer, &formula, &[], &end, step), combine(std::slice::from_ref(&fold)));
        passes += &format!(
            "{start}
            {gather}
            {tree}
            if (lane == 0u) {{
                {shared}[thread] = {total};
            }}
            workgroupBarrier();
            {total} = {shared}[thread - lane];\n"
        );
    }
    for (stores, end) in [(&map.stores, &*end), (row_stores, "1u")] {
        if !stores.is_empty() {
            passes += &pass(writer, &Formula::new(stores.iter().flat_map(Store::roots), &map.dims), stores, end, "");
        }
    }
    let text = format!(
        "let lanes = {};
        let lane_step = 1u;
        let lane = thread & (lanes - 1u);
        let row = group * ({THREADS}u >> countTrailingZeros(lanes)) + (thread >> countTrailingZeros(lanes));
        {passes}",
        writer.count(*lanes)
    );
    Body { text, threads: THREADS, workgroups: rows.div_ceil(THREADS / lanes), steps }
}
