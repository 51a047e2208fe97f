//! One thread for each point of a grid, or for a few of a large one.

use pelton_planner::count;
use pelton_planner::kernel::Map;

use super::formula::Formula;
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

/// From so many points on, a thread takes so many. Memory reaches its full speed only with many loads under way.
const LARGE: (usize, usize) = (1 << 20, 4);

pub fn body<D: Dialect>(writer: &mut Writer<D>, map: &Map) -> Body {
    let (formula, points) = (Formula::new(map.roots(), &map.dims), count(&map.dims));
    let walk = writer.walk(&formula.layouts, &(0..map.dims.len()).collect::<Vec<_>>(), "index");
    let statements = formula.after(writer, &map.stores, &[&walk]);
    writer.for_each_index(
        points,
        if points < LARGE.0 { 1 } else { LARGE.1 },
        formula.steps(),
        &format!("{walk}{statements}"),
    )
}
