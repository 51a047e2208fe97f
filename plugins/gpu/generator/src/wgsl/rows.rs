//! The lanes of a row pass over it once for each total, and once more to store.

use super::formula::Formula;
use super::tree::{Fold, combine};
use super::writer::{Main, Writer};
use crate::kernel::{Rows, Store, THREADS};
use crate::view::count;

pub fn main(writer: &mut Writer, Rows { map, totals, row_stores, lanes }: &Rows) -> Main {
    let (last, mut passes) = (map.dims.len() - 1, String::new());
    let (rows, len) = (count(&map.dims[..last]), map.dims[last]);
    let [row_count, end] = [rows, len].map(|value| writer.count(value));
    let mut steps = 0;
    let mut pass = |writer: &mut Writer, formula: &Formula<'_>, stores: &[Store], end: &str, more: &str| {
        steps += formula.steps() * len.div_ceil(*lanes);
        let walk = writer.walk(&formula.layouts.iter().collect::<Vec<_>>(), &(0..last).collect::<Vec<_>>());
        let strides: Vec<_> = formula.layouts.iter().map(|layout| writer.number(layout.strides[last])).collect();
        let statements = formula.statements(writer, stores, |at| format!("steps[{at}] + index * {}", strides[at]));
        format!(
            "if row < {row_count} {{
                let steps = {walk}(row);
                for (var index = lane; index < {end}; index += lanes) {{
                    {statements}
                    {more}
                }}
            }}\n"
        )
    };
    for (number, (reduction, value)) in totals.iter().enumerate() {
        let formula = Formula::new([value].into_iter(), &map.dims);
        let fold = Fold::new(writer, number, *reduction, &formula.name(value), value.dtype);
        let Fold { total, shared, start, step, .. } = &fold;
        let (gather, tree) = (pass(writer, &formula, &[], &end, step), combine(std::slice::from_ref(&fold)));
        passes += &format!(
            "{start}
            {gather}
            {tree}
            if lane == 0u {{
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
    let body = format!(
        "let lanes = {};
        let lane_step = 1u;
        let lane = thread & (lanes - 1u);
        let row = group * ({THREADS}u / lanes) + thread / lanes;
        {passes}",
        writer.count(*lanes)
    );
    Main { body, threads: THREADS, workgroups: rows.div_ceil(THREADS / lanes), steps }
}
