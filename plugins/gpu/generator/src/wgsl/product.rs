//! A workgroup computes a tile. It brings a slab of each operand into shared memory, and each thread multiplies four
//! rows of one by four columns of the other, in registers. A thread's rows and columns are `side` apart, so that
//! neighbouring threads touch neighbouring elements.

use super::scalar::{self, type_name};
use super::writer::{Main, Writer};
use crate::Layout;
use crate::kernel::Product;

/// A patch's rows and columns are the components of a `vec4`.
const PATCH: usize = Product::PATCH;

pub fn main(writer: &mut Writer, product: &Product) -> Main {
    let Product { operands, batch, rows, columns, depth, side, accumulator, target } = product;
    let (vector, tile) = (format!("vec4<{}>", type_name(*accumulator)), side * PATCH);
    let results = target.layout.select(1..target.layout.rank());
    let walk_batch = writer.walk(&[&operands[0].layout, &operands[1].layout, &results], batch);
    let [left, right] = [0, 1].map(|operand| Slab::new(writer, product, operand, &results));

    let parts = target.dims()[0];
    let terms = product.count(depth).div_ceil(parts);
    let workgroups = parts * product.count(batch) * product.tiles(rows) * product.tiles(columns);
    let steps = terms * PATCH * PATCH;
    let [row_tiles, column_tiles] = [rows, columns].map(|axes| writer.count(product.tiles(axes)));
    let [batch, depth] = [batch, depth].map(|axes| writer.count(product.count(axes)));
    let [offset, part_stride, terms] =
        [target.layout.offset, target.layout.strides[0], terms as i64].map(|value| writer.number(value));
    let rounded = scalar::cast("total", *accumulator, target.dtype);
    let store = writer.store(target, "row_start + column_steps[column]", &rounded);
    let each_row = |line: fn(usize) -> String| (0..PATCH).map(line).collect::<String>();
    let multiply = each_row(|row| format!("partial[{row}] += left[{row}] * right;\n"));
    let accumulate = each_row(|row| format!("totals[{row}] += partial[{row}];\n"));
    let Slab { shared: left_slab, walk: walk_rows, count: row_count, prepare: prepare_left, fill: fill_left } = left;
    let Slab { shared: right_slab, walk: walk_columns, count: column_count, prepare: prepare_right, fill: fill_right } =
        right;
    let pitch = side + 1;
    let body = format!(
        "let across = thread % {side}u;
        let down = thread / {side}u;
        let matrix = group / ({column_tiles} * {row_tiles});
        let corner = vec2(group / {column_tiles} % {row_tiles}, group % {column_tiles}) * {tile}u;
        let part = matrix / {batch};
        let starts = {walk_batch}(matrix % {batch});
        {prepare_left}
        {prepare_right}
        var totals = array<{vector}, {PATCH}>();
        let end = min((part + 1u) * {terms}, {depth});
        for (var first = part * {terms}; first < end; first += {side}u) {{
            {fill_left}
            {fill_right}
            workgroupBarrier();
            var partial = array<{vector}, {PATCH}>();
            for (var term = 0u; term < {side}u; term++) {{
                let left = {left_slab}[term * {pitch}u + down];
                let right = {right_slab}[term * {pitch}u + across];
                {multiply}
            }}
            {accumulate}
            workgroupBarrier();
        }}
        let origin = corner + vec2(down, across);
        var column_steps = vec4<u32>();
        for (var column = 0u; column < {PATCH}u; column++) {{
            column_steps[column] = {walk_columns}(origin.y + column * {side}u)[1];
        }}
        for (var row = 0u; row < {PATCH}u && origin.x + row * {side}u < {row_count}; row++) {{
            let row_start = {offset} + part * {part_stride} + starts[2] + {walk_rows}(origin.x + row * {side}u)[1];
            for (var column = 0u; column < {PATCH}u && origin.y + column * {side}u < {column_count}; column++) {{
                let total = totals[row][column];
                {store}
            }}
        }}"
    );
    Main { body, threads: side * side, workgroups, steps }
}

/// The text for one operand. Its lines are the rows of the left operand, or the columns of the right.
struct Slab {
    shared: String,
    /// From a line to its steps in the operand and in the target.
    walk: String,
    count: String,
    /// Finds the term and the four lines that this thread loads. Lines past the end repeat the last.
    prepare: String,
    /// Loads them for the slab that begins at the term `first`.
    fill: String,
}

impl Slab {
    fn new(writer: &mut Writer, product: &Product, operand: usize, results: &Layout) -> Self {
        let (view, lines) = (&product.operands[operand], [&product.rows, &product.columns][operand]);
        let (side, vector) = (product.side, format!("vec4<{}>", type_name(product.accumulator)));
        // The extra column spreads a column of the slab over the banks of shared memory.
        let pitch = side + 1;
        let shared =
            writer.declare("slab", |name| format!("var<workgroup> {name}: array<{vector}, {}>;", side * pitch));
        let (walk, walk_depth) =
            (writer.walk(&[&view.layout, results], lines), writer.walk(&[&view.layout], &product.depth));
        let finest = |axes: &[usize]| {
            let innermost = axes.iter().rfind(|&&axis| view.dims()[axis] > 1);
            innermost.map_or(u64::MAX, |&axis| view.layout.strides[axis].unsigned_abs())
        };
        let terms_are_adjacent = writer.count(usize::from(finest(&product.depth) < finest(lines)));
        let (count, offset) = (writer.count(product.count(lines)), writer.number(view.layout.offset));
        let prepare = format!(
            "let term{operand} = select(down, across, {terms_are_adjacent} != 0u);
            let line{operand} = select(across, down, {terms_are_adjacent} != 0u);
            var lines{operand} = vec4<u32>();
            for (var line = 0u; line < {PATCH}u; line++) {{
                let index = min(corner[{operand}] + line{operand} + line * {side}u, {count} - 1u);
                lines{operand}[line] = {offset} + starts[{operand}] + {walk}(index)[0];
            }}"
        );
        let load = |line: usize| {
            let (element, name) =
                (writer.load(view, &format!("lines{operand}[{line}] + steps")), format!("element{line}"));
            let widened = scalar::cast(&name, view.dtype.widened(), product.accumulator);
            format!("let {name} = {element};\nelements{operand}[{line}] = {widened};\n")
        };
        let loads: String = (0..PATCH).map(load).collect();
        let fill = format!(
            "var elements{operand} = {vector}();
            if first + term{operand} < end {{
                let steps = {walk_depth}(first + term{operand})[0];
                {loads}
            }}
            {shared}[term{operand} * {pitch}u + line{operand}] = elements{operand};"
        );
        Self { shared, walk, count, prepare, fill }
    }
}
