//! Runs each kernel through its launch code, with all of its memory against guard pages: at the start, and then at the
//! end. A stray access ends the process; `--test-threads 1` shows in which test. `PELTON_ISA` picks the kernels.

#![cfg(unix)]

mod along_axes;
mod blocks;
mod elementwise;
#[path = "../graphs/mod.rs"]
mod graphs;
mod layers;
mod operand;
#[path = "../../../kernels/tests/guarded/pages.rs"]
mod pages;
mod products;

use std::fmt::Debug;
use std::sync::Arc;

use pelton_cpu::Exposed;
use pelton_device::{Buffer, Input, Value};
use pelton_ir::{Bindings, GraphBuilder, Op, Type, UnaryOp, ValueId};

use self::blocks::guarding;
use self::graphs::{compile, cpu, graph};
use self::operand::{Arrangement, Operand, bytes_of};
use self::pages::{Side, guarded_side};

/// Around one and several vectors of each instruction set.
const WIDTHS: [usize; 16] = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47, 63, 65, 129];

/// How the first operand lies, and how the others do.
fn arrangements(rank: usize) -> Vec<[Arrangement; 2]> {
    use Arrangement::*;
    let mut pairs = vec![[RowMajor; 2], [Gaps; 2], [Owned; 2]];
    if rank > 1 {
        pairs.extend([[LastTwoSwapped; 2], [RowMajor, LastTwoSwapped], [LastTwoSwapped, RowMajor]]);
    }
    if rank > 2 {
        pairs.extend([[ColumnMajor; 2], [ChannelsLast; 2], [ChannelsLast, RowMajor]]);
    }
    pairs
}

type KernelCall<'a> = dyn Fn(Side, &mut [Arc<dyn Buffer>]) -> Vec<Value> + 'a;

/// Asserts that the results are the same on both sides, whose surroundings differ.
fn on_both_sides(what: &dyn Debug, operands: &[Operand], run: &KernelCall<'_>) {
    let types: Vec<_> = operands.iter().map(|operand| &operand.ty).collect();
    for pair in arrangements(types.iter().map(|ty| ty.rank()).max().unwrap_or(0)) {
        let [at_end, at_start] = [Side::End, Side::Start].map(|side| {
            let place = |(at, operand): (usize, &Operand)| operand.place(pair[at.min(1)], side);
            let mut buffers: Vec<_> = operands.iter().enumerate().map(place).collect();
            // A weight is packed at its second use, and at the last the operands are given away.
            let lent_runs = if pair[0] == Arrangement::Owned { 2 } else { 0 };
            let mut results: Vec<_> = (0..lent_runs).flat_map(|_| run(side, &mut buffers.clone())).collect();
            results.extend(run(side, &mut buffers));
            results.iter().map(|result| bytes_of(&*result.buffer, &result.ty)).collect::<Vec<_>>()
        });
        assert!(at_end == at_start, "{what:?} of {types:?} as {pair:?} depends on memory that is not its own");
    }
}

fn execute(op: &Op, operands: &[Operand], side: Side, buffers: &mut [Arc<dyn Buffer>]) -> Vec<Value> {
    let types = op.infer(&operands.iter().map(|operand| &operand.ty).collect::<Vec<_>>()).unwrap();
    let results = guarding(side, || cpu().execute(op, &Input::offered(buffers), &types.iter().collect::<Vec<_>>()));
    types.into_iter().zip(results.unwrap()).map(|(ty, buffer)| Value { ty, buffer }).collect()
}

fn check(op: impl Into<Op>, operands: &[Operand]) {
    let op = op.into();
    on_both_sides(&op, operands, &|side, buffers| execute(&op, operands, side, buffers));
}

/// For the kernels that only the compiler chooses.
fn check_fused(operands: &[Operand], body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Vec<ValueId>) {
    let types: Vec<Type> = operands.iter().map(|operand| operand.ty.clone().into()).collect();
    let program = compile(graph(&types, body));
    let text = program.text();
    assert!(text.contains("fused"), "{text}");
    on_both_sides(&text, operands, &|side, buffers| {
        // Bound anew, since a second run would take its blocks from an arena.
        let bound = program.bind(&Bindings::new()).unwrap();
        guarding(side, || bound.run(buffers, &())).unwrap()
    });
}

#[test]
fn operands_and_results_touch_the_guard() {
    let side_of = |buffer: &Arc<dyn Buffer>| {
        let memory = Exposed::of(&**buffer).unwrap();
        guarded_side(std::ptr::with_exposed_provenance(memory.address()), memory.bytes())
    };
    for side in [Side::Start, Side::End] {
        assert_eq!(side_of(&Operand::float(&[17]).place(Arrangement::RowMajor, side)), Some(side));
        let operands = [Operand::float(&[16, 17])];
        let mut buffers = [operands[0].place(Arrangement::RowMajor, side)];
        assert_eq!(side_of(&execute(&Op::Unary(UnaryOp::Neg), &operands, side, &mut buffers)[0].buffer), Some(side));
    }
}
