//! One thread for each point of a grid.

use super::formula::Formula;
use super::writer::{Main, Writer};
use crate::kernel::Map;
use crate::view::count;

pub fn main(writer: &mut Writer, map: &Map) -> Main {
    let formula = Formula::new(map.roots(), &map.dims);
    let walk = writer.walk(&formula.layouts.iter().collect::<Vec<_>>(), &(0..map.dims.len()).collect::<Vec<_>>());
    let statements = formula.statements(writer, &map.stores, |layout| format!("steps[{layout}]"));
    writer.for_each_index(count(&map.dims), formula.steps(), &format!("let steps = {walk}(index);\n{statements}"))
}
