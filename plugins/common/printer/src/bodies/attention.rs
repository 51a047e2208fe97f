//! A workgroup takes a tile of rows through the columns that they see. For each tile of those it computes the scores,
//! turns them into weights in shared memory, and adds the weighted values to its sums. A softmax is kept up as it goes:
//! each row has its greatest score so far, and its sums are scaled down whenever that grows.

use pelton_ir::{BinaryOp, CompareOp, DType, Op, Reduction, Scalar, UnaryOp};
use pelton_planner::kernel::{Attention, PATCH, Tiling};

use super::formula::Formula;
use super::tile::{Operand, Side, finished, for_each_sum, multiply, pitch, places, slabs, sums};
use super::tree::fold_into;
use crate::dialect::Dialect;
use crate::writer::{Body, Writer};

const FLOAT: DType = DType::F32;
const BATCH: &[usize] = &[0, 1];
const ROWS: &[usize] = &[2, 3];
const COLUMNS: &[usize] = &[4];
const WIDTH: &[usize] = &[5];

/// The names that the parts of the text share.
struct Names {
    row_count: String,
    slabs: [String; 2],
    /// For each row of the tile, its first column and the one after its last.
    firsts: String,
    ends: String,
    weights: String,
}

pub fn body<D: Dialect>(writer: &mut Writer<D>, kernel: &Attention) -> Body {
    let Attention { dims, scores, values, tiling, results, .. } = kernel;
    let (square, tile) = (Tiling { patches: [1, 1], ..*tiling }, tiling.len(0));
    let (parts, width, rows) = (results.dims[0], results.dims[5], dims[2] * dims[3]);
    let (row_tiles, width_tiles) = (rows.div_ceil(tile), width.div_ceil(tiling.len(1)));
    let (workgroups, span) =
        (parts * dims[0] * dims[1] * row_tiles * width_tiles, dims[4].div_ceil(parts).next_multiple_of(tile));
    let steps = span * PATCH * PATCH / tile * (scores.iter().map(|(_, depth)| depth).sum::<usize>() + 2 * tile + 128);
    let [row_count, width_count, matrices, row_tiles, width_tiles, span] =
        [rows, width, dims[0] * dims[1], row_tiles, width_tiles, span].map(|it| writer.count(it));
    let [firsts, ends] = ["firsts", "ends"].map(|stem| writer.shared(stem, "u32", tile));
    let weights = writer.shared("weights", "vec4<f32>", tile * pitch(tiling, 0));
    let names = Names { row_count, slabs: slabs(writer, tiling, FLOAT), firsts, ends, weights };

    let mut step = String::new();
    for (number, (pair, depth)) in scores.iter().enumerate() {
        let (grid, name) = ([&dims[..], &[*depth]].concat(), format!("scores{number}"));
        let sides = [(0, ROWS, "first_row", &*names.row_count), (1, COLUMNS, "start", "stop")].map(
            |(axis, lines, corner, count)| {
                let operand = Operand {
                    value: &pair[axis],
                    grid: &grid,
                    axes: [BATCH, lines, WIDTH],
                    place: ["matrix", corner, count],
                    condition: "",
                };
                Side::new(writer, &operand, &names.slabs[axis], &square, axis)
            },
        );
        step += &(sums::<D>(&name, &square, FLOAT)
            + &multiply::<D>(sides, ["0u", &writer.count(*depth)], &name, &square, FLOAT));
    }
    step += &weigh(writer, kernel, &names, &square);
    let (find_seen, condition) = if kernel.has_gaps { seen(writer, &names, tile) } else { Default::default() };
    let (grid, place) = ([&dims[..], &[width]].concat(), ["matrix", "first_feature", &width_count]);
    let operand = Operand { value: values, grid: &grid, axes: [BATCH, WIDTH, COLUMNS], place, condition: &condition };
    let sides = [Side::resident(&names.weights, tiling, 0), Side::new(writer, &operand, &names.slabs[1], tiling, 1)];
    step += &multiply::<D>(sides, ["start", &format!("min(start + {tile}u, stop)")], "mixed", tiling, FLOAT);

    let text = format!(
        "{places}
        let first_feature = group % {width_tiles} * {features}u;
        let first_row = ({row_tiles} - 1u - group / {width_tiles} % {row_tiles}) * {tile}u;
        let part = group / ({width_tiles} * {row_tiles}) / {matrices};
        let matrix = group / ({width_tiles} * {row_tiles}) % {matrices};
        {ranges}
        let stop = min(highest, (part + 1u) * {span});
        let nothing = {nothing};
        var tops = vec4<f32>(nothing);
        var masses = vec4<f32>();
        {mixed}
        for (var start = max(lowest, part * {span}); start < stop; start += {tile}u) {{
            {find_seen}
            {step}
        }}
        {finish}",
        places = places(tiling),
        features = tiling.len(1),
        ranges = ranges(writer, kernel, &names, tile),
        nothing = writer.constant(&Scalar::Float(f64::NEG_INFINITY), FLOAT),
        mixed = sums::<D>("mixed", tiling, FLOAT),
        finish = finish(writer, kernel, &names, &width_count),
    );
    Body { text, threads: tiling.threads(), workgroups, steps }
}

/// Shares each row's range, and finds the `lowest` and `highest` bounds of those that are not empty.
fn ranges<D: Dialect>(writer: &mut Writer<D>, kernel: &Attention, names: &Names, tile: usize) -> String {
    let (formula, Names { row_count, firsts, ends, .. }) = (Formula::new(&kernel.range, &kernel.dims), names);
    let to_matrix = writer.walk(&formula.layouts, BATCH, "matrix");
    let to_row = writer.walk(&formula.layouts, ROWS, &format!("min(first_row + thread, {row_count} - 1u)"));
    let statements = formula.after(writer, &[], &[&to_matrix, &to_row]);
    let [first, end] = kernel.range.each_ref().map(|bound| formula.name(bound));
    format!(
        "if (thread < {tile}u) {{
            {to_matrix}{to_row}{statements}
            {firsts}[thread] = select(0x7fffffffu, {first}, {first} < {end});
            {ends}[thread] = select(0u, {end}, {first} < {end});
        }}
        workgroupBarrier();
        var lowest = 0x7fffffffu;
        var highest = 0u;
        for (var row = 0u; row < {tile}u; row++) {{
            lowest = min(lowest, {firsts}[row]);
            highest = max(highest, {ends}[row]);
        }}"
    )
}

/// The text that notes which columns of a tile some row sees, and the condition that asks that of a `term`.
fn seen<D: Dialect>(writer: &mut Writer<D>, Names { firsts, ends, .. }: &Names, tile: usize) -> (String, String) {
    let seen = writer.shared("seen", "u32", tile);
    let text = format!(
        "if (thread < {tile}u) {{
            var rows = 0u;
            for (var row = 0u; row < {tile}u; row++) {{
                rows += u32(start + thread >= {firsts}[row]) & u32(start + thread < {ends}[row]);
            }}
            {seen}[thread] = rows;
        }}"
    );
    (text, format!(" && {seen}[term - start] != 0u"))
}

/// Turns the scores into weights in shared memory. On the way they take the place of the first scores.
fn weigh<D: Dialect>(writer: &mut Writer<D>, kernel: &Attention, names: &Names, square: &Tiling) -> String {
    let Names { row_count, firsts, ends, weights, .. } = names;
    let mut at_each_score = |value, before: &str, after: &dyn Fn(String) -> String| {
        let formula = Formula::new([value], &kernel.dims);
        let to_matrix = writer.walk(&formula.layouts, BATCH, "matrix");
        let to_row = writer.walk(&formula.layouts, ROWS, &format!("min(first_row + row, {row_count} - 1u)"));
        let to_column = writer.walk(&formula.layouts, COLUMNS, "min(start + column, stop - 1u)");
        let statements = formula.after(writer, &[], &[&to_matrix, &to_row, &to_column]);
        let for_sum = format!("{before}{to_column}{statements}{}", after(formula.name(value)));
        format!("{to_matrix}{}", for_each_sum::<D>(square, &to_row.to_string(), &for_sum))
    };
    let totals: String =
        (0..kernel.scores.len()).map(|at| format!("let total{at} = scores{at}[piece][component];\n")).collect();
    let unseen = if kernel.normalizes { "nothing" } else { "0.0f" };
    let mut text = at_each_score(&kernel.weight, &totals, &|weight| {
        let is_seen = format!("start + column >= {firsts}[row] && start + column < min({ends}[row], stop)");
        format!("scores0[piece][component] = select({unseen}, {weight}, {is_seen});")
    });
    if kernel.normalizes {
        let greatest = |total: &str, value: &str| fold_into::<D>(total, Reduction::Max, value, FLOAT);
        let exp = |x: &str| D::apply(&Op::Unary(UnaryOp::Exp), &[(x, FLOAT)]);
        let rescale: String = (0..kernel.tiling.patches[1])
            .map(|patch| format!("mixed[own_row * {}u + {patch}u]", kernel.tiling.patches[1]))
            .map(|sum| format!("{sum} = {sum} * vec4<f32>(shrink);\n"))
            .collect();
        let for_row = format!(
            "let base = select(peaks[own_row], 0.0f, {} != 0u);\nlet shrink = {};\nmasses[own_row] *= shrink;\n{rescale}",
            is_nothing::<D>("peaks[own_row]"),
            exp("tops[own_row] - base")
        );
        let power = format!(
            "scores0[piece][component] = {};\nmasses[own_row] += scores0[piece][component];",
            exp("scores0[piece][component] - base")
        );
        text += &format!(
            "var peaks = tops;\n{}{}{}tops = peaks;\n",
            for_each_sum::<D>(square, "", &greatest("peaks[own_row]", "scores0[piece][component]")),
            along_rows::<D>("peaks", Reduction::Max, names, square),
            for_each_sum::<D>(square, &for_row, &power)
        );
    }
    if let Some(factor) = &kernel.factor {
        text += &at_each_score(factor, "", &|factor| format!("scores0[piece][component] *= {factor};"));
    }
    for column in 0..PATCH {
        let (rows, side) = ([0, 1, 2, 3].map(|row| format!("scores0[{row}][{column}]")).join(", "), square.sides[1]);
        text +=
            &format!("{weights}[(across + {}u) * {}u + down] = vec4<f32>({rows});\n", column * side, pitch(square, 0));
    }
    text
}

/// Folds a vector with a number for each of a thread's rows over all threads that have those rows, through the left slab.
fn along_rows<D: Dialect>(vector: &str, reduction: Reduction, names: &Names, tiling: &Tiling) -> String {
    let (slab, pitch, side) = (&names.slabs[0], pitch(tiling, 0), tiling.sides[1]);
    let fold = |row| fold_into::<D>(&format!("{vector}[{row}]"), reduction, &format!("other[{row}]"), FLOAT);
    format!(
        "{slab}[across * {pitch}u + down] = {vector};
        workgroupBarrier();
        {vector} = {slab}[down];
        for (var lane = 1u; lane < {side}u; lane++) {{
            let other = {slab}[lane * {pitch}u + down];
            {}
        }}\n",
        (0..PATCH).map(fold).collect::<String>()
    )
}

fn is_nothing<D: Dialect>(x: &str) -> String {
    D::apply(&Op::Compare(CompareOp::Eq), &[(x, FLOAT), ("nothing", FLOAT)])
}

fn finish<D: Dialect>(writer: &mut Writer<D>, kernel: &Attention, names: &Names, width: &str) -> String {
    let ending = Formula::new(kernel.results.roots(), &kernel.results.dims);
    let walks =
        [(&[0][..], "part"), (&[1, 2], "matrix"), (&[3, 4], "first_row + row"), (&[5], "first_feature + column")];
    let [to_part, to_matrix, to_row, to_column] = walks.map(|(axes, index)| writer.walk(&ending.layouts, axes, index));
    let statements = ending.after(writer, &kernel.results.stores, &[&to_part, &to_matrix, &to_row, &to_column]);
    let (mut before, mut for_row) = (String::new(), "let share = 1.0f;\n".to_owned());
    if kernel.normalizes {
        before = along_rows::<D>("masses", Reduction::Sum, names, &kernel.tiling);
        for_row = format!(
            "let share = select({}, 0.0f, {} != 0u);\nlet total1 = tops[own_row] + {};\n",
            D::apply(&Op::Binary(BinaryOp::Div), &[("1.0f", FLOAT), ("masses[own_row]", FLOAT)]),
            is_nothing::<D>("tops[own_row]"),
            D::apply(&Op::Unary(UnaryOp::Log), &[("masses[own_row]", FLOAT)])
        );
    }
    before += &finished("mixed");
    let for_sum = format!(
        "{to_column}
        if (first_row + row < {} && first_feature + column < {width}) {{
            let total0 = finished[piece][component] * share;
            {statements}
        }}",
        names.row_count
    );
    format!(
        "{before}{to_part}{to_matrix}{}",
        for_each_sum::<D>(&kernel.tiling, &format!("{for_row}{to_row}"), &for_sum)
    )
}
