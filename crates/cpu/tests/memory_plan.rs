//! What programs take from the allocator. Its counters belong to the process, so the tests take turns.

mod graphs;

use std::sync::{Arc, Mutex, MutexGuard};

use pelton_device::{BoundProgram, Buffer, Host, Value};
use pelton_ir::{
    BinaryOp, CompareOp, Composite, DType, Graph, GraphBuilder, NodeKind, Op, Reduction, Result, Symbol, TensorType,
    ValueId,
};
use pelton_runtime::memory::{empty_cache, reset_peak, stats};
use pelton_runtime::sync::lock;

use self::graphs::*;

const LEN: usize = 1 << 15;
const BYTES: usize = LEN * size_of::<i64>();

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = lock(&TURN);
    empty_cache();
    turn
}

/// A running sum, which never reuses its operand.
fn scan(builder: &mut GraphBuilder, x: ValueId) -> ValueId {
    op(builder, Op::Scan { reduction: Reduction::Sum, axis: 0 }, &[x])
}

fn scanned(x: &[i64], times: usize) -> Vec<i64> {
    let mut x = x.to_vec();
    (0..times).for_each(|_| (1..x.len()).for_each(|at| x[at] = x[at].wrapping_add(x[at - 1])));
    x
}

fn scans(ty: TensorType, times: usize) -> Arc<Graph> {
    graph(&[ty.into()], |b, x| vec![(0..times).fold(x[0], |x, _| scan(b, x))])
}

/// Of a run that follows a few others.
fn warm_allocations(bound: &dyn BoundProgram, inputs: &mut [Arc<dyn Buffer>]) -> usize {
    let mut count = || {
        let before = stats().allocations;
        bound.run(inputs, &()).unwrap();
        stats().allocations - before
    };
    [(); 4].map(|()| count())[3]
}

#[test]
fn a_warm_call_allocates_only_its_outputs_and_reuses_dead_memory() {
    let _turn = turn();
    let (bound, x) = (bind(scans(vector(LEN), 20)), vec![1; LEN]);
    let mut inputs = [upload(&x)];
    assert_eq!(warm_allocations(&*bound, &mut inputs), 1);

    let idle = stats().live_bytes;
    reset_peak();
    assert_eq!(download(&bound.run(&mut inputs, &()).unwrap()[0]), scanned(&x, 20));
    assert!((3 * BYTES..4 * BYTES).contains(&(stats().peak_bytes - idle)), "{:?}", stats());
    assert_eq!(stats().live_bytes, idle);
}

#[test]
fn the_scratch_of_threaded_kernels_is_planned_too() {
    let _turn = turn();
    let ty = TensorType::new(DType::F32, [4usize, 4, 128, 32]);
    let bound = bind(graph(&[ty.clone().into()], |b, x| {
        let mixed = op(b, Composite::Attention { scale: 0.1, causal: true }.into(), &[x[0]; 3]);
        vec![op(b, Op::ArgSort { axis: 2, descending: false }, &[mixed])]
    }));
    let mut inputs = [cpu().upload(&ty, &vec![0; ty.known_bytes()]).unwrap()];
    assert_eq!(warm_allocations(&*bound, &mut inputs), 1);
}

#[test]
fn bindings_share_an_arena_until_the_cache_is_emptied() {
    let _turn = turn();
    let program = compile(scans(vector(Symbol::new("n")), 4));
    let _bindings: Vec<_> = (1..=100)
        .map(|n| {
            let bound = program.bind(&with_n(n * 10)).unwrap();
            assert_eq!(warm_allocations(&*bound, &mut [upload(&vec![1; n as usize * 10])]), 1);
            bound
        })
        .collect();
    assert!((16_000..32_000).contains(&stats().cached_bytes), "{:?}", stats());
    empty_cache();
    assert_eq!(stats().cached_bytes, 0);
}

#[test]
fn runs_that_leave_the_plan_are_right_and_hold_no_arena() {
    let _turn = turn();
    let (if_true, if_false) = (scans(vector(LEN), 3), scans(vector(LEN), 0));
    let bound = bind(graph(&[vector(LEN).into(), number().into()], |b, x| {
        let (first, goes_on) = (scan(b, x[0]), with_constant(b, Op::Compare(CompareOp::Gt), x[1], 1));
        let result = node(b, NodeKind::Cond { if_true, if_false }, &[goes_on, first]);
        vec![op(b, Op::Binary(BinaryOp::FloorDiv), &[result, x[1]])]
    }));
    let x: Vec<_> = (0..LEN as i64).map(|at| at % 3 - 1).collect();
    let run = |divisor: i64| bound.run(&mut [upload(&x), cpu().upload(&number(), &divisor.to_ne_bytes())?], &());
    let check = |divisor| {
        let expected = scanned(&x, if divisor > 1 { 4 } else { 1 }).into_iter().map(|x| x.div_euclid(divisor));
        let output = run(divisor).unwrap().remove(0);
        assert!(download(&output).into_iter().eq(expected));
        output
    };

    let idle = stats().live_bytes;
    let kept = [2, 2, 2, 1, 1, 2, 1, 2, 2, 2, 2, 2, 1].map(check);
    assert!(run(0).is_err());
    assert_eq!(stats().live_bytes - idle, kept.len() * BYTES);
    std::thread::scope(|scope| (1..=3).for_each(|divisor| _ = scope.spawn(move || [divisor; 20].map(check))));
    assert_eq!(stats().live_bytes - idle, kept.len() * BYTES);
}

#[test]
fn sizes_that_depend_on_data_are_planned_once_they_repeat() {
    let _turn = turn();
    let bound = bind(graph(&[number().into()], |b, count| {
        b.push(NodeKind::Measure(Symbol::new("n")), count).unwrap();
        let positions = op(b, Op::Iota { len: Symbol::new("n").into() }, &[]);
        let (first, second) = (scan(b, positions), scan(b, positions));
        let sums = op(b, Op::Binary(BinaryOp::Add), &[first, second]);
        vec![scan(b, sums)]
    }));
    let allocations = [900i64, 700, 800, 800, 800, 800].map(|count| {
        let mut inputs = [cpu().upload(&number(), &count.to_ne_bytes()).unwrap()];
        let before = stats().allocations;
        bound.run(&mut inputs, &()).unwrap();
        stats().allocations - before
    });
    assert_eq!((&allocations[..4], allocations[5]), (&[allocations[0]; 4][..], 1));
}

/// Keeps its arguments, if it has been given somewhere to put them.
#[derive(Default)]
struct Collector(Option<Mutex<Vec<Value>>>);

impl Host for Collector {
    fn call(&self, _: usize, arguments: Vec<Value>, _: &[TensorType]) -> Result<Vec<Value>> {
        self.0.iter().for_each(|kept| lock(kept).extend(arguments.clone()));
        Ok(Vec::new())
    }
}

#[test]
fn what_a_callback_keeps_is_never_overwritten() {
    let _turn = turn();
    let bound = bind(graph(&[vector(LEN).into()], |b, x| {
        let shown = scan(b, x[0]);
        b.push(NodeKind::Callback { function: 0, results: vec![] }, &[shown]).unwrap();
        vec![(0..4).fold(shown, |x, _| scan(b, x))]
    }));
    let collector = Collector(Some(Mutex::default()));
    for (value, host) in (1..).zip([&Collector(None), &Collector(None), &collector, &collector, &Collector(None)]) {
        bound.run(&mut [upload(&vec![value; LEN])], host).unwrap();
    }
    let kept: Vec<_> = collector.0.unwrap().into_inner().unwrap().iter().map(download).collect();
    assert!(kept == [3, 4].map(|value| scanned(&vec![value; LEN], 1)));
}
