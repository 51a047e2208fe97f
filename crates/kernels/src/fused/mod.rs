//! The tile interpreter: it runs several elementwise loops one after the other on a tile that stays in the cache.
//!
//! Each value of a formula has a register, which is a run on the stack. The loops are those of single operations, so
//! the results have the same bits.

mod strided;
mod totals;

use std::mem::MaybeUninit;

use smallvec::SmallVec;

pub use self::strided::{MOST_OPERANDS, Target};
pub use self::totals::is_worth_folding;
use crate::strided::{InnerLoop, MOST_INPUTS};
use crate::tiling::repeat;

const MOST_VALUES: usize = 128;
const LONGEST_TILE: usize = 1024;
/// Room for the most values of the widest type, at the shortest tile.
const WORKSPACE_BYTES: usize = MOST_VALUES * size_of::<u64>() * spacing(32);
/// The last reader of a result.
const END: u8 = u8::MAX;

/// The elements from one register to the next. The gap keeps registers from sharing the low bits of their addresses,
/// which would stall loads behind stores.
const fn spacing(tile: usize) -> usize {
    tile + if tile < 64 { tile } else { 64 }
}

#[derive(Clone, Copy)]
enum Source {
    Input,
    Constant(u64),
    Step(InnerLoop<'static>, [u8; MOST_INPUTS]),
}

#[derive(Clone, Copy)]
struct Value {
    source: Source,
    bytes: u8,
    last_reader: u8,
    /// The sum of the element sizes of the registers before its own.
    register: u16,
}

/// Values that are numbered as they are added, the inputs first.
pub struct Formula {
    values: SmallVec<[Value; 24]>,
    inputs: usize,
}

impl Formula {
    pub fn new(input_bytes: impl Iterator<Item = usize>) -> Self {
        let mut formula = Self { values: SmallVec::new(), inputs: 0 };
        input_bytes.for_each(|bytes| formula.inputs = formula.push(Source::Input, bytes) + 1);
        formula
    }

    /// The element is the first `bytes` bytes.
    pub fn constant(&mut self, element: [u8; 8], bytes: usize) -> usize {
        self.push(Source::Constant(u64::from_ne_bytes(element)), bytes)
    }

    /// `widths` has the loop's element size for the output and then for each input.
    pub fn step(&mut self, run: InnerLoop<'static>, widths: &[usize], inputs: &[usize]) -> usize {
        assert!(inputs.iter().map(|&input| usize::from(self.values[input].bytes)).eq(widths[1..].iter().copied()));
        let reader = self.values.len() as u8;
        inputs.iter().for_each(|&input| self.values[input].last_reader = reader);
        self.push(Source::Step(run, std::array::from_fn(|at| inputs[at.min(inputs.len() - 1)] as u8)), widths[0])
    }

    fn push(&mut self, source: Source, bytes: usize) -> usize {
        assert!(matches!(bytes, 1 | 2 | 4 | 8));
        self.values.push(Value { source, bytes: bytes as u8, last_reader: 0, register: 0 });
        self.values.len() - 1
    }

    /// The loop that gives these values, unless the formula is too long.
    pub fn finish(self, results: &[usize]) -> Option<Loop> {
        let Self { mut values, inputs } = self;
        if values.len() > MOST_VALUES {
            return None;
        }
        results.iter().for_each(|&result| values[result].last_reader = END);
        let bytes = assign_registers(&mut values);
        let mut tile = LONGEST_TILE;
        while spacing(tile) * bytes > WORKSPACE_BYTES {
            tile /= 2;
        }
        Some(Loop { values, inputs, results: results.iter().map(|&result| result as u8).collect(), tile })
    }
}

/// Gives the sum of the registers' element sizes. Inputs and constants keep theirs, to be filled once for many tiles.
fn assign_registers(values: &mut [Value]) -> usize {
    let (mut free, mut end) = (SmallVec::<[(u8, u16); 8]>::new(), 0);
    for at in 0..values.len() {
        let Value { source, bytes, .. } = values[at];
        let vacant = free.iter().rposition(|&(width, _)| width == bytes && matches!(source, Source::Step(..)));
        values[at].register = vacant.map_or_else(|| end, |vacant| free.remove(vacant).1);
        end = end.max(values[at].register + u16::from(bytes));
        if let Source::Step(_, inputs) = source {
            for input in inputs.map(|input| values[usize::from(input)]) {
                let is_spent = matches!(input.source, Source::Step(..)) && usize::from(input.last_reader) == at;
                if is_spent && !free.contains(&(input.bytes, input.register)) {
                    free.push((input.bytes, input.register));
                }
            }
        }
    }
    end.into()
}

/// A formula that is ready to run.
pub struct Loop {
    values: SmallVec<[Value; 24]>,
    inputs: usize,
    results: SmallVec<[u8; 16]>,
    /// The elements of a register.
    tile: usize,
}

#[repr(align(64))]
struct Workspace(MaybeUninit<[u8; WORKSPACE_BYTES]>);

/// Where the current tile of each value is: in its register, or in an operand's or a result's own memory.
type Places = [*mut u8; MOST_VALUES];

impl Loop {
    /// Whether a result can be written over an input without first setting the input aside.
    pub fn is_done_with(&self, input: usize, result: usize) -> bool {
        self.values[input].last_reader < self.results[result]
    }

    fn is_step(&self, value: usize) -> bool {
        matches!(self.values[value].source, Source::Step(..))
    }

    /// Each value's register. Those of constants get `len` elements.
    #[inline(always)]
    fn registers(&self, workspace: &mut Workspace, len: usize) -> Places {
        assert!(len <= self.tile);
        let (start, mut places) = (workspace.0.as_mut_ptr().cast::<u8>(), [std::ptr::null_mut(); MOST_VALUES]);
        for (place, value) in places.iter_mut().zip(&self.values) {
            *place = start.wrapping_add(usize::from(value.register) * spacing(self.tile));
            if let Source::Constant(element) = &value.source {
                // SAFETY: `finish` has chosen a tile at which all registers lie within the workspace.
                unsafe { repeat(value.bytes.into(), std::ptr::from_ref(element).cast(), *place, len) };
            }
        }
        places
    }

    #[inline(always)]
    fn compute(&self, places: &Places, len: usize) {
        for (value, &place) in self.values.iter().zip(places).skip(self.inputs) {
            if let Source::Step(run, inputs) = value.source {
                run(place, inputs.map(|input| places[usize::from(input)].cast_const()), len);
            }
        }
    }
}
