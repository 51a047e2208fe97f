//! Collects a shader's text and its parameters side by side, so that they cannot disagree.

use pelton_ir::{DType, Result, Scalar, ensure};

use super::arrays::Arrays;
use super::scalar::{self, type_name};
use super::{Dispatch, Limits, MOST_WORK, PARAMETER_BYTES, Shader};
use crate::kernel::{Kernel, THREADS};
use crate::view::merge_axes;
use crate::{Layout, View, word_bytes};

/// The entry point. Its body sees `group` and `thread`, the numbers of the workgroup and of the thread within it.
pub struct Main {
    pub body: String,
    pub threads: usize,
    pub workgroups: usize,
    /// A rough count of one thread's steps of arithmetic.
    pub steps: usize,
}

fn push_number(numbers: &mut Vec<u32>, value: i64) -> String {
    numbers.push(value as u32);
    word_at("", numbers.len() - 1)
}

/// The word with this number, counted from the row that `base` adds.
fn word_at(base: &str, word: usize) -> String {
    format!("parameters[{base}{}u].{}", word / 4, ["x", "y", "z", "w"][word % 4])
}

/// The parameter block has rows of four words: first the `numbers`, and then the `table`.
pub struct Writer {
    /// Single parameters, whose places the text names.
    numbers: Vec<u32>,
    /// The lengths and strides of axes, whose count varies from launch to launch.
    table: Vec<u32>,
    arrays: Arrays,
    declarations: Vec<String>,
}

impl Writer {
    pub fn new(kernel: &Kernel, limits: &Limits) -> Result<Self> {
        // The first number is the dispatch's first workgroup.
        let (mut numbers, arrays) = (vec![0], Arrays::of(kernel, limits)?);
        let declarations = vec![arrays.declarations(|value| push_number(&mut numbers, value as i64))];
        Ok(Self { numbers, table: Vec::new(), arrays, declarations })
    }

    /// The expression for a new u32 parameter. Positions wrap, so it may be negative.
    pub fn number(&mut self, value: i64) -> String {
        push_number(&mut self.numbers, value)
    }

    pub fn count(&mut self, value: usize) -> String {
        self.number(value as i64)
    }

    /// A parameter of any dtype.
    pub fn constant(&mut self, value: &Scalar, dtype: DType) -> String {
        self.bits(scalar::word(value, dtype), dtype)
    }

    pub fn bits(&mut self, bits: u64, dtype: DType) -> String {
        let low = self.number(bits as i64);
        let word = match word_bytes(dtype) {
            8 => format!("u64({low}) | (u64({}) << 32u)", self.number((bits >> 32) as i64)),
            _ => low,
        };
        format!("bitcast<{}>({word})", type_name(dtype))
    }

    /// Adds a declaration, given as a function of its name, and returns that name.
    pub fn declare(&mut self, stem: &str, declaration: impl FnOnce(&str) -> String) -> String {
        let name = format!("{stem}{}", self.declarations.len());
        self.declarations.push(declaration(&name));
        name
    }

    /// The element at a position in the view's storage.
    pub fn load(&self, view: &View, position: &str) -> String {
        format!("load{}({position})", self.arrays.number_of(view))
    }

    pub fn store(&self, view: &View, position: &str, value: &str) -> String {
        format!("store{}({position}, {value});\n", self.arrays.number_of(view))
    }

    /// Declares a function from a row-major index into some axes of the layouts to an array of the steps that each
    /// layout takes to get there. It loops over the table of axes, so one text serves every rank.
    pub fn walk(&mut self, layouts: &[&Layout], axes: &[usize]) -> String {
        let layouts: Vec<_> = layouts.iter().map(|layout| layout.select(axes.iter().copied())).collect();
        let strides: Vec<_> = layouts.iter().map(|layout| &layout.strides[..]).collect();
        let merged = merge_axes(&layouts[0].dims, &strides);
        let (width, first) = ((1 + layouts.len()).div_ceil(4), self.table.len() / 4);
        for (len, strides) in merged.iter().skip(1).rev() {
            self.table.extend([*len as u32].into_iter().chain(strides.iter().map(|&stride| stride as u32)));
            self.table.resize(self.table.len().next_multiple_of(4), 0);
        }
        let (first, end) = (self.count(first), self.count(self.table.len() / 4));
        let (mut inner, mut outermost) = (String::new(), String::new());
        for layout in 0..layouts.len() {
            inner += &format!("steps[{layout}] += along * {};\n", word_at("row + ", 1 + layout));
            let stride = self.number(merged.first().map_or(0, |(_, strides)| strides[layout]));
            outermost += &format!("steps[{layout}] += rest * {stride};\n");
        }
        let array = format!("array<u32, {}>", layouts.len());
        self.declare("walk", |name| {
            format!(
                "fn {name}(index: u32) -> {array} {{
                    var steps = {array}();
                    var rest = index;
                    for (var row = TABLE + {first}; row < TABLE + {end}; row += {width}u) {{
                        let len = parameters[row].x;
                        let outer = rest / len;
                        let along = rest - outer * len;
                        rest = outer;
                        {inner}
                    }}
                    {outermost}
                    return steps;
                }}"
            )
        })
    }

    /// An entry point whose body runs once for each `index` below the count.
    pub fn for_each_index(&mut self, count: usize, steps: usize, body: &str) -> Main {
        let end = self.count(count);
        let body = format!("let index = group * {THREADS}u + thread;\nif index < {end} {{\n{body}\n}}");
        Main { body, threads: THREADS, workgroups: count.div_ceil(THREADS), steps }
    }

    pub fn finish(self, Main { body, threads, workgroups, steps }: &Main, limits: &Limits) -> Result<Shader> {
        let Self { mut numbers, table, arrays, declarations } = self;
        let (rows, table_start) = (PARAMETER_BYTES / 16, numbers.len().div_ceil(4));
        numbers.resize(table_start * 4, 0);
        numbers.extend(table);
        ensure!(numbers.len() <= rows * 4, Unsupported, "the operands have too many strided axes for one GPU kernel");
        let declarations = declarations.join("\n");
        let scalars = scalar::declarations(&format!("{declarations}\n{body}"));
        let source = format!(
            "@group(0) @binding(0) var<uniform> parameters: array<vec4<u32>, {rows}>;
            const TABLE = {table_start}u;
            {scalars}
            {declarations}
            @compute @workgroup_size({threads})
            fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {{
                let group = parameters[0].x + id.x;
                {body}
            }}"
        );
        let work = (threads * steps.max(&1)) as u64;
        let most = limits.workgroups.min((MOST_WORK / work).max(1) as usize);
        let dispatch = |first: usize| {
            let workgroups = most.min(workgroups - first) as u32;
            let parameters = [&[first as u32], &numbers[1..]].concat();
            Dispatch { parameters, workgroups, work: work * u64::from(workgroups) }
        };
        let dispatches = (0..*workgroups).step_by(most).map(dispatch).collect();
        Ok(Shader { source: indented(&source), bindings: arrays.bindings(), dispatches })
    }
}

/// Indents by braces, so that a driver's complaint about a shader can be read.
fn indented(source: &str) -> String {
    let (mut text, mut depth) = (String::with_capacity(source.len()), 0usize);
    for line in source.lines().map(str::trim).filter(|line| !line.is_empty()) {
        depth = depth.saturating_sub(usize::from(line.starts_with('}')));
        text.extend(std::iter::repeat_n("  ", depth).chain([line, "\n"]));
        depth += usize::from(line.ends_with('{'));
    }
    text
}
