//! Collects a kernel's text and its parameters side by side, so that they cannot disagree.

use std::marker::PhantomData;
use std::ops::Range;

use pelton_ir::{DType, Scalar};
use pelton_planner::kernel::THREADS;
use pelton_planner::{Layout, StorageId, View, merge_axes};

use crate::dialect::{Dialect, word};

/// A walk over up to so many axes has the text of one over exactly so many, so that few ranks need a text of their own.
const USUAL_RANK: usize = 3;

/// A kernel's body. It sees `group` and `thread`, the numbers of the workgroup and of the thread within it.
pub struct Body {
    pub text: String,
    pub threads: usize,
    pub workgroups: usize,
    /// A rough count of one thread's steps of arithmetic.
    pub steps: usize,
}

/// A storage that a kernel touches.
pub struct Array {
    pub storage: StorageId,
    pub dtype: DType,
    /// The part that it uses.
    pub bytes: Range<usize>,
    pub is_written: bool,
}

pub struct Writer<D> {
    pub parameters: Vec<u32>,
    pub arrays: Vec<Array>,
    /// The name and the type of each array that a workgroup shares.
    pub shared: Vec<(String, String)>,
    names: usize,
    dialect: PhantomData<D>,
}

impl<D: Dialect> Writer<D> {
    pub fn new(reads: Vec<&View>, writes: Vec<&View>) -> Self {
        let mut arrays = Vec::<Array>::new();
        for (view, is_written) in reads.into_iter().map(|it| (it, false)).chain(writes.into_iter().map(|it| (it, true)))
        {
            let bytes = view.bytes();
            match arrays.iter_mut().find(|array| array.storage == view.storage) {
                Some(array) => {
                    array.bytes = array.bytes.start.min(bytes.start)..array.bytes.end.max(bytes.end);
                    array.is_written |= is_written;
                }
                None => arrays.push(Array { storage: view.storage, dtype: view.dtype, bytes, is_written }),
            }
        }
        Self { parameters: Vec::new(), arrays, shared: Vec::new(), names: 0, dialect: PhantomData }
    }

    /// The expression for a new u32 parameter. Positions wrap, so it may be negative.
    pub fn number(&mut self, value: i64) -> String {
        self.parameters.push(value as u32);
        D::parameter(self.parameters.len() - 1)
    }

    pub fn count(&mut self, value: usize) -> String {
        self.number(value as i64)
    }

    /// A parameter of any dtype.
    pub fn constant(&mut self, value: &Scalar, dtype: DType) -> String {
        self.bits(word(value, dtype), dtype)
    }

    pub fn bits(&mut self, bits: u64, dtype: DType) -> String {
        let low = self.number(bits as i64);
        let word = match dtype.bytes() {
            8 => format!("u64({low}) | (u64({}) << 32u)", self.number((bits >> 32) as i64)),
            _ => low,
        };
        format!("bitcast<{}>({word})", D::type_name(dtype))
    }

    /// One that nothing else has.
    pub fn name(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}{}", self.names)
    }

    /// Declares an array that the workgroup shares, and gives its name.
    pub fn shared(&mut self, stem: &str, element: &str, len: usize) -> String {
        let name = self.name(stem);
        self.shared.push((name.clone(), format!("array<{element}, {len}>")));
        name
    }

    /// The element at a position in the view's storage.
    pub fn load(&self, view: &View, position: &str) -> String {
        D::load(self.array_of(view), view.dtype, position)
    }

    pub fn store(&self, view: &View, position: &str, value: &str) -> String {
        D::store(self.array_of(view), position, (value, view.dtype))
    }

    fn array_of(&self, view: &View) -> usize {
        self.arrays.iter().position(|array| array.storage == view.storage).expect("a kernel lists all its views")
    }

    /// From a row-major index into some axes of the layouts, which is below 2^31, to the steps that each takes to get there.
    pub fn walk(&mut self, layouts: &[Layout], axes: &[usize], index: &str) -> Walk {
        let name = self.name("walk");
        let Some(first) = layouts.first() else { return Walk { text: String::new(), name } };
        let strides: Vec<Vec<_>> =
            layouts.iter().map(|it| axes.iter().map(|&axis| it.strides[axis]).collect()).collect();
        let dims: Vec<_> = axes.iter().map(|&axis| first.dims[axis]).collect();
        let mut levels = merge_axes(&dims, &strides.iter().map(Vec::as_slice).collect::<Vec<_>>());
        levels.reverse();
        levels.resize(if levels.len() < 2 { 1 } else { levels.len().max(USUAL_RANK) }, (1, vec![0; layouts.len()]));

        let (mut text, last) = (format!("let {name}_rest0 = {index};\n"), levels.len() - 1);
        for (level, &(len, _)) in levels[..last].iter().enumerate() {
            // A GPU has no instruction that divides, but a multiplication and a shift give the same.
            let shift = 31 + len.next_power_of_two().ilog2();
            let [factor, shift, len] =
                [(1u64 << shift).div_ceil(len as u64), shift.into(), len as u64].map(|it| self.number(it as i64));
            let (rest, outer) = (format!("{name}_rest{level}"), format!("{name}_rest{}", level + 1));
            text += &format!("let {outer} = u32((u64({rest}) * u64({factor})) >> {shift});\n");
            text += &format!("let {name}_along{level} = {rest} - {outer} * {len};\n");
        }
        for layout in 0..layouts.len() {
            let term = |(level, (_, strides)): (usize, &(_, Vec<_>))| {
                format!(
                    "{name}_{}{level} * {}",
                    if level == last { "rest" } else { "along" },
                    self.number(strides[layout])
                )
            };
            text += &format!(
                "let {name}_{layout} = {};\n",
                levels.iter().enumerate().map(term).collect::<Vec<_>>().join(" + ")
            );
        }
        Walk { text, name }
    }

    /// A body whose text runs once for each `index` below the count, with `run` of them for each thread.
    pub fn for_each_index(&mut self, count: usize, run: usize, steps: usize, text: &str) -> Body {
        let (end, each, unrolled) = (self.count(count), THREADS * run, D::unrolled(run));
        let text = match run {
            1 => format!("let index = group * {THREADS}u + thread;\nif (index < {end}) {{\n{text}\n}}"),
            // Without a branch between a thread's points, their loads are all under way at once.
            _ => format!(
                "if ((group + 1u) * {each}u <= {end}) {{
                    {unrolled}
                    for (var turn = 0u; turn < {run}u; turn++) {{
                        let index = group * {each}u + turn * {THREADS}u + thread;
                        {text}
                    }}
                }} else {{
                    {rolled}
                    for (var index = group * {each}u + thread; index < {end}; index += {THREADS}u) {{
                        {text}
                    }}
                }}",
                rolled = D::unrolled(1)
            ),
        };
        Body { text, threads: THREADS, workgroups: count.div_ceil(each), steps: steps * run }
    }
}

/// It is printed as the statements that compute the steps.
pub struct Walk {
    text: String,
    name: String,
}

impl Walk {
    /// The variable with the steps of the layout with this number.
    pub fn steps(&self, layout: usize) -> String {
        format!("{}_{layout}", self.name)
    }
}

impl std::fmt::Display for Walk {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

/// Indents by braces, so that a compiler's complaint about a kernel can be read.
pub fn indented(source: &str) -> String {
    let (mut text, mut depth) = (String::with_capacity(source.len()), 0usize);
    for line in source.lines().map(str::trim).filter(|line| !line.is_empty()) {
        depth = depth.saturating_sub(usize::from(line.starts_with('}')));
        text.extend(std::iter::repeat_n("  ", depth).chain([line, "\n"]));
        depth += usize::from(line.ends_with('{'));
    }
    text
}
