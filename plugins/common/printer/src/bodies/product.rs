//! A workgroup computes a tile of sums, and each thread then runs the epilogue on its own.

use pelton_planner::kernel::{PATCH, Product};

use super::formula::Formula;
use super::tile::{Operand, Side, finished, for_each_sum, multiply, places, slabs, sums};
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

pub fn body<D: Dialect>(writer: &mut Writer<D>, product: &Product) -> Body {
    let Product { dims, operands, batch, rows, columns, depth, tiling, results } = product;
    let (dtype, parts) = (operands[0].dtype, results.dims[0]);
    let [matrices, down, across, all_terms] =
        [batch, rows, columns, depth].map(|axes| axes.iter().map(|&axis| dims[axis]).product::<usize>());
    let (row_tiles, column_tiles) = (down.div_ceil(tiling.len(0)), across.div_ceil(tiling.len(1)));
    let (workgroups, terms) =
        (parts * matrices * row_tiles * column_tiles, all_terms.div_ceil(parts).next_multiple_of(tiling.slab));
    let steps = terms * PATCH * PATCH * tiling.patches[0] * tiling.patches[1];
    let [matrices, row_count, column_count, all_terms, row_tiles, column_tiles, terms] =
        [matrices, down, across, all_terms, row_tiles, column_tiles, terms].map(|it| writer.count(it));

    let slabs = slabs(writer, tiling, dtype);
    let sides = [(0, rows, "first_row", &row_count), (1, columns, "first_column", &column_count)].map(
        |(axis, lines, corner, count)| {
            let (axes, place) = ([&batch[..], lines, depth], ["matrix", corner, count]);
            Side::new(
                writer,
                &Operand { value: &operands[axis], grid: dims, axes, place, condition: "" },
                &slabs[axis],
                tiling,
                axis,
            )
        },
    );
    let span = [&format!("part * {terms}")[..], &format!("min((part + 1u) * {terms}, {all_terms})")];
    let multiply = multiply::<D>(sides, span, "sums", tiling, dtype);

    let ending = Formula::new(results.roots(), &results.dims);
    let mut walk = |axes: &[usize], index| {
        writer.walk(&ending.layouts, &axes.iter().map(|axis| axis + 1).collect::<Vec<_>>(), index)
    };
    let (to_matrix, to_row, to_column) =
        (walk(batch, "matrix"), walk(rows, "first_row + row"), walk(columns, "first_column + column"));
    let to_part = writer.walk(&ending.layouts, &[0], "part");
    let statements = ending.after(writer, &results.stores, &[&to_part, &to_matrix, &to_row, &to_column]);
    let epilogue = format!(
        "{to_column}
        if (first_row + row < {row_count} && first_column + column < {column_count}) {{
            let total0 = finished[piece][component];
            {statements}
        }}"
    );
    let text = format!(
        "{}
        let first_column = group % {column_tiles} * {}u;
        let first_row = group / {column_tiles} % {row_tiles} * {}u;
        let part = group / ({column_tiles} * {row_tiles}) / {matrices};
        let matrix = group / ({column_tiles} * {row_tiles}) % {matrices};
        {}
        {multiply}
        {}
        {to_part}
        {to_matrix}
        {}",
        places(tiling),
        tiling.len(1),
        tiling.len(0),
        sums::<D>("sums", tiling, dtype),
        finished("sums"),
        for_each_sum::<D>(tiling, &to_row.to_string(), &epilogue)
    );
    Body { text, threads: tiling.threads(), workgroups, steps }
}
