//! The product of two operands over one tile.
//!
//! The workgroup brings a slab of each into shared memory, and each thread multiplies its rows of one by its columns of
//! the other, in registers. Meanwhile the loads of the next slabs are under way. An operand's *lines* are its rows or its
//! columns. A thread's lines are spaced apart, so that neighbouring threads touch neighbouring elements.

use pelton_ir::DType;
use pelton_planner::expr::Expr;
use pelton_planner::kernel::{PATCH, Tiling};

use super::formula::Formula;
use crate::dialect::Dialect;
use crate::writer::Writer;

/// The variables with a thread's place down and across the workgroup.
const PLACES: [&str; 2] = ["down", "across"];

/// Neighbours form squares of four. Shared memory then serves the two that read the same vector in one go, on both sides.
pub fn places(tiling: &Tiling) -> String {
    let squares = tiling.sides[1] / 2;
    format!(
        "let across = thread / 4u % {squares}u * 2u + thread % 2u;
        let down = thread / 4u / {squares}u * 2u + thread / 2u % 2u;\n"
    )
}

/// The vectors that hold one term of all the lines of a tile. One more spreads a slab over the banks of shared memory.
pub fn pitch(tiling: &Tiling, axis: usize) -> usize {
    tiling.len(axis) / PATCH + 1
}

/// Declares the shared memory for the slabs of both operands.
pub fn slabs<D: Dialect>(writer: &mut Writer<D>, tiling: &Tiling, dtype: DType) -> [String; 2] {
    [0, 1].map(|axis| writer.shared("slab", &vector::<D>(dtype), tiling.slab * pitch(tiling, axis)))
}

fn vector<D: Dialect>(dtype: DType) -> String {
    format!("vec4<{}>", D::type_name(dtype))
}

/// Declares a thread's sums as zeros. See [`for_each_sum`] for their order.
pub fn sums<D: Dialect>(name: &str, tiling: &Tiling, dtype: DType) -> String {
    format!("var {name} = array<{}, {}>();\n", vector::<D>(dtype), PATCH * tiling.patches[0] * tiling.patches[1])
}

/// Copies the sums to `finished`, for an epilogue. If a driver does not write out the epilogue's loop, the array that it
/// indexes goes to memory, and the sums must stay in registers while they grow.
pub fn finished(name: &str) -> String {
    format!("var finished = {name};\n")
}

/// Runs `for_row` for each of a thread's rows, and `for_sum` for each of its columns in that. They see the `row` and
/// `column` within the tile, the thread's number for the row as `own_row`, and its sum at `[piece][component]`.
pub fn for_each_sum<D: Dialect>(tiling: &Tiling, for_row: &str, for_sum: &str) -> String {
    let [rows, columns] = tiling.patches.map(|patches| patches * PATCH);
    let line = |axis: usize, own: &str| {
        format!(
            "{} + {own} / {PATCH}u * {}u + {own} % {PATCH}u * {}u",
            PLACES[axis],
            tiling.sides[axis],
            tiling.len(axis) / PATCH
        )
    };
    format!(
        "{}
        for (var own_row = 0u; own_row < {rows}u; own_row++) {{
            let row = {};
            {for_row}
            {}
            for (var own_column = 0u; own_column < {columns}u; own_column++) {{
                let column = {};
                let piece = own_row * {}u + own_column / {PATCH}u;
                let component = own_column % {PATCH}u;
                {for_sum}
            }}
        }}\n",
        D::unrolled(rows),
        line(0, "own_row"),
        D::unrolled(columns),
        line(1, "own_column"),
        tiling.patches[1]
    )
}

/// An operand in the device's memory.
pub struct Operand<'a> {
    pub value: &'a Expr,
    pub grid: &'a [usize],
    /// The axes of the batch, the lines and the terms.
    pub axes: [&'a [usize]; 3],
    /// Expressions for the index in the batch, the first line of the tile, and the line after the last of all.
    pub place: [&'a str; 3],
    /// A condition on `term`, beside its being before the end. A term that fails it counts as zero.
    pub condition: &'a str,
}

/// The text for one side of a product.
pub struct Side {
    /// Finds the lines that this thread loads. Lines past the end repeat the last.
    prepare: String,
    /// Loads its share of the slab that begins at the term `next`.
    fetch: String,
    /// Puts that into shared memory.
    share: String,
    /// The first vector of `term`, in the slab that begins at the term `at`.
    vectors: (String, String),
}

impl Side {
    /// One that is in shared memory whole, from the term `first` on.
    pub fn resident(name: &str, tiling: &Tiling, axis: usize) -> Self {
        let [prepare, fetch, share] = Default::default();
        Self {
            prepare,
            fetch,
            share,
            vectors: (name.into(), format!("(at - first + term) * {}u", pitch(tiling, axis))),
        }
    }

    pub fn new<D: Dialect>(
        writer: &mut Writer<D>,
        operand: &Operand<'_>,
        slab: &str,
        tiling: &Tiling,
        axis: usize,
    ) -> Self {
        let Operand { value, grid, axes: [batch, lines, terms], place: [matrix, corner, count], condition } = *operand;
        let (formula, vector, pitch) = (Formula::new([value], grid), vector::<D>(value.dtype), pitch(tiling, axis));
        let (groups, depth, threads, layouts) = (pitch - 1, tiling.slab, tiling.threads(), formula.layouts.len());
        let turns = groups * depth / threads;
        let finest = |axes: &[usize]| {
            let largest = formula.layouts.iter().max_by_key(|layout| layout.extent().len());
            let innermost = axes.iter().rfind(|&&axis| grid[axis] > 1).zip(largest);
            innermost.map_or(u64::MAX, |(&axis, layout)| layout.strides[axis].unsigned_abs())
        };
        let (own_term, own_group) = match finest(terms) < finest(lines) {
            true => (format!("item % {depth}u"), format!("item / {depth}u")),
            false => (format!("item / {groups}u"), format!("item % {groups}u")),
        };
        let each_turn = |text: String| {
            let unrolled = D::unrolled(turns);
            format!(
                "{unrolled}\nfor (var turn = 0u; turn < {turns}u; turn++) {{\nlet item = thread + turn * {threads}u;\n{text}}}\n"
            )
        };
        let each_line = |text: String| {
            format!("{}\nfor (var line = 0u; line < {PATCH}u; line++) {{\n{text}}}\n", D::unrolled(PATCH))
        };

        let (starts, held) = (writer.name("starts"), writer.name("held"));
        let to_matrix = writer.walk(&formula.layouts, batch, matrix);
        let to_line = writer.walk(
            &formula.layouts,
            lines,
            &format!("min({corner} + {own_group} + line * {groups}u, {count} - 1u)"),
        );
        let start = |layout: usize| format!("{starts}[turn * {layouts}u + {layout}u][line]");
        let keep = |layout| format!("{} = {} + {};\n", start(layout), to_matrix.steps(layout), to_line.steps(layout));
        let prepare = format!(
            "var {held} = array<{vector}, {turns}>();\nvar {starts} = array<vec4<u32>, {}>();\n{to_matrix}{}",
            (turns * layouts).max(1),
            each_turn(each_line(format!("{to_line}{}", (0..layouts).map(keep).collect::<String>())))
        );
        let to_term = writer.walk(&formula.layouts, terms, "term");
        let statements =
            formula.statements(writer, &[], |layout| format!("{} + {}", start(layout), to_term.steps(layout)));
        let loads = each_line(format!("{statements}{held}[turn][line] = {};\n", formula.name(value)));
        let fetch = each_turn(format!(
            "let term = next + {own_term};\n{held}[turn] = {vector}();\nif (term < end{condition}) {{\n{to_term}{loads}}}\n"
        ));
        let share = each_turn(format!("{slab}[{own_term} * {pitch}u + {own_group}] = {held}[turn];\n"));
        Self { prepare, fetch, share, vectors: (slab.into(), format!("term * {pitch}u")) }
    }
}

/// Adds the products of the terms from `first` to before `end` to the sums. All threads of the workgroup must take part.
pub fn multiply<D: Dialect>(
    sides: [Side; 2],
    [first, end]: [&str; 2],
    name: &str,
    tiling: &Tiling,
    dtype: DType,
) -> String {
    let (vector, depth, [down, across]) = (vector::<D>(dtype), tiling.slab, tiling.patches);
    // Summing each slab apart keeps the rounding small, where there are registers for that.
    let is_staged = down * across == 1;
    let (running, mut step) = (if is_staged { "partial" } else { name }, String::new());
    for (axis, Side { vectors: (slab, start), .. }) in sides.iter().enumerate() {
        for patch in 0..tiling.patches[axis] {
            step += &format!(
                "let side{axis}_{patch} = {slab}[{start} + {} + {}u];\n",
                PLACES[axis],
                patch * tiling.sides[axis]
            );
        }
    }
    for (row, patch) in (0..down * PATCH).flat_map(|row| (0..across).map(move |patch| (row, patch))) {
        let (sum, left) = (
            format!("{running}[{}]", row * across + patch),
            format!("{vector}(side0_{}[{}])", row / PATCH, row % PATCH),
        );
        step += &match dtype.is_float() {
            true => format!("{sum} = fma({left}, side1_{patch}, {sum});\n"),
            false => format!("{sum} = {sum} + {left} * side1_{patch};\n"),
        };
    }
    let (begin, finish) = match is_staged {
        true => (
            sums::<D>(running, tiling, dtype),
            (0..PATCH).map(|at| format!("{name}[{at}] = {name}[{at}] + partial[{at}];\n")).collect(),
        ),
        false => (String::new(), String::new()),
    };
    let [left, right] = sides;
    let (prepare, fetch, share) = (left.prepare + &right.prepare, left.fetch + &right.fetch, left.share + &right.share);
    format!(
        "{{
            let first = {first};
            let end = {end};
            {prepare}
            {{
                let next = first;
                {fetch}
            }}
            {rolled}
            for (var at = first; at < end; at += {depth}u) {{
                {share}
                workgroupBarrier();
                let next = at + {depth}u;
                {fetch}
                {begin}
                {unrolled}
                for (var term = 0u; term < {depth}u; term++) {{
                    {step}
                }}
                {finish}
                workgroupBarrier();
            }}
        }}\n",
        rolled = D::unrolled(1),
        unrolled = D::unrolled(depth.min(16))
    )
}
