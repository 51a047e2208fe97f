//! Compiled graphs: binding, donation, failures, regions and callbacks.

mod graphs;

use std::sync::{Arc, Mutex};

use pelton_device::{Buffer, Host, Value};
use pelton_ir::{
    BinaryOp, Combine, CompareOp, DType, Graph, GraphBuilder, ListOp, Literal, NodeKind, Op, Reduction, Result, Shape,
    Size, Span, Symbol, TensorType, Type, ValueId, Window, bail,
};

use self::graphs::*;

const ADD: Op = Op::Binary(BinaryOp::Add);

fn n() -> Size {
    Symbol::new("n").into()
}

fn prefix(builder: &mut GraphBuilder, x: ValueId, len: impl Into<Size>) -> ValueId {
    op(builder, Op::Slice(Window::along(&[0usize].into(), 0, Span::new(Size::ZERO, len))), &[x])
}

#[test]
fn binding_checks_what_was_assumed_of_symbols() {
    let program = compile(graph(&[vector(n()).into()], |b, x| vec![prefix(b, x[0], 3usize)]));
    let outputs = program.bind(&with_n(4)).unwrap().run(&mut [upload(&[5, 6, 7, 8])], &()).unwrap();
    assert_eq!(download(&outputs[0]), [5, 6, 7]);
    let refusal = |bindings| program.bind(&bindings).err().unwrap().to_string();
    assert_eq!(refusal(with_n(2)), "slice: 3 positions from 0 in steps of 1 leave axis 0 of shape (2,)");
    assert_eq!(refusal(Default::default()), "an input: the size n must be known here, but it is symbolic");

    let error = program.bind(&with_n(4)).unwrap().run(&mut [upload(&[5, 6, 7])], &()).err().unwrap();
    assert_eq!(error.to_string(), "input 0: expected int64(4,), not int64(3,)");
}

#[test]
fn the_duration_grows_with_the_sizes() {
    let program = compile(graph(&[vector(n()).into()], |b, x| vec![op(b, ADD, &[x[0], x[0]])]));
    let [short, long] = [10, 10_000_000].map(|n| program.bind(&with_n(n)).unwrap().nanoseconds());
    assert!(short < 1_000 && (1_000_000..1_000_000_000).contains(&long), "{short} {long}");
}

#[test]
fn sizes_that_do_not_suit_a_branch_matter_only_if_it_runs() {
    let captures = [vector(n()).into()];
    let if_true = graph(&captures, |b, x| {
        let first = prefix(b, x[0], 3usize);
        vec![sum(b, first)]
    });
    let if_false = graph(&captures, |b, x| vec![sum(b, x[0])]);
    let program = compile(graph(&captures, |b, x| {
        let is_positive = with_constant(b, Op::Compare(CompareOp::Gt), x[0], 0);
        let any = op(b, reduce(Reduction::Max), &[is_positive]);
        vec![node(b, NodeKind::Cond { if_true, if_false }, &[any, x[0]])]
    }));
    let bound = program.bind(&with_n(2)).unwrap();
    assert_eq!(download(&bound.run(&mut [upload(&[-1, -2])], &()).unwrap()[0]), [-3]);
    assert!(bound.run(&mut [upload(&[1, 2])], &()).err().unwrap().to_string().starts_with("slice: 3 positions"));
}

#[test]
fn nodes_after_a_measure_follow_each_runs_count() {
    let bound = bind(graph(&[vector(4usize).into()], |b, x| {
        let mask = with_constant(b, Op::Compare(CompareOp::Gt), x[0], 0);
        let ones = op(b, Op::Cast(DType::I64), &[mask]);
        let count = sum(b, ones);
        b.push(NodeKind::Measure(Symbol::new("n")), &[count]).unwrap();
        let positions = op(b, Op::Nonzero { count: n() }, &[mask]);
        vec![op(b, Op::Gather { axis: 0 }, &[x[0], positions])]
    }));
    for (x, positive) in
        [([3, -1, 4, 0], &[3, 4][..]), ([0, 5, 0, 6], &[5, 6]), ([0; 4], &[]), ([1, 2, 3, 4], &[1, 2, 3, 4])]
    {
        assert_eq!(download(&bound.run(&mut [upload(&x)], &()).unwrap()[0]), positive);
    }
}

#[test]
fn views_follow_the_layout_of_each_call() {
    let square = TensorType::new(DType::I64, [2usize, 2]);
    let bound = bind(graph(&[square.clone().into()], |b, x| {
        let row = op(b, Op::Slice(Window::along(&square.shape, 0, Span::new(1usize, 1usize))), x);
        vec![row, op(b, Op::Reshape([4usize].into()), x)]
    }));
    let mut memory = [0i64, 1, 2, 3, 4, 5];
    for (first, strides) in [(0, [2, 1]), (1, [2, 1]), (0, [1, 2]), (1, [3, 0]), (2, [2, 1])] {
        // SAFETY: the elements lie in `memory`, which outlives the buffer.
        let x = unsafe {
            pelton_cpu::share(
                memory[first..].as_mut_ptr().cast(),
                &square,
                &strides,
                pelton_cpu::Access::Writable,
                Box::new(()),
            )
        };
        let all = [0, strides[1], strides[0], strides[0] + strides[1]].map(|at| (first + at) as i64);
        assert_eq!(bound.run(&mut [x], &()).unwrap().iter().map(download).collect::<Vec<_>>(), [&all[2..], &all]);
    }
}

/// Puts 9 at one position of each of two caches, and then divides 12 by `divisor(the first cache, its last input)`.
fn two_caches(divisor: fn(&mut GraphBuilder, ValueId, ValueId) -> ValueId) -> Arc<Graph> {
    graph(&[3usize, 3, 1, 1].map(|len| vector(len).into()), |b, x| {
        let (nine, twelve) = (full(b, 9), full(b, 12));
        let scatter = Op::Scatter { axis: 0, combine: Combine::Replace };
        let [keys, values] = [0, 1].map(|cache| op(b, scatter.clone(), &[x[cache], x[2], nine]));
        let divisor = divisor(b, keys, x[3]);
        vec![keys, values, op(b, Op::Binary(BinaryOp::FloorDiv), &[twelve, divisor])]
    })
}

fn cache_inputs(position: i64, divisor: i64) -> [Arc<dyn Buffer>; 4] {
    [upload(&[1, 2, 3]), upload(&[4, 5, 6]), upload(&[position]), upload(&[divisor])]
}

#[test]
fn donated_inputs_are_updated_in_place_and_other_inputs_are_not() {
    let mut inputs = cache_inputs(1, 4);
    let _also_held = inputs[1].clone();
    let outputs = bind(two_caches(|_, _, given| given)).run(&mut inputs, &()).unwrap();
    assert_eq!(outputs.iter().map(download).collect::<Vec<_>>(), [&[1, 9, 3][..], &[4, 9, 6], &[3]]);
    assert_eq!([read(&inputs[0], 3), read(&inputs[1], 3)], [[1, 9, 3], [4, 5, 6]]);
}

#[test]
fn a_failure_leaves_every_input_as_it_was() {
    let independent = two_caches(|_, _, given| given);
    let dependent = two_caches(|b, keys, given| op(b, Op::Binary(BinaryOp::Mul), &[keys, given]));
    for bound in [independent, dependent].map(bind) {
        for (mut inputs, message) in [
            (cache_inputs(1, 0), "floor_divide: integer division by zero"),
            (cache_inputs(3, 1), "scatter: index 3 is out of range for size 3"),
        ] {
            assert_eq!(bound.run(&mut inputs, &()).err().unwrap().to_string(), message);
            assert_eq!([read(&inputs[0], 3), read(&inputs[1], 3)], [[1, 2, 3], [4, 5, 6]]);
        }
    }
}

#[test]
fn a_chain_of_updates_stays_in_the_input() {
    let bound = bind(graph(&[vector(3usize).into()], |b, x| {
        let add_at = |b: &mut GraphBuilder, x, at: usize| {
            let window = Window::along(&[3usize].into(), 0, Span::new(at, 1usize));
            with_constant(b, Op::SliceUpdate { window, combine: Combine::Add }, x, 10)
        };
        vec![[0, 2, 0].into_iter().fold(x[0], |x, at| add_at(b, x, at))]
    }));
    let mut inputs = [upload(&[1, 2, 3])];
    bound.run(&mut inputs, &()).unwrap();
    assert_eq!(read(&inputs[0], 3), [21, 2, 13]);
}

#[test]
fn constants_survive_being_updated_by_many_threads() {
    let literal = Literal::new(vector(2usize), bytemuck::cast_slice(&[10i64, 20]).to_vec()).unwrap();
    let bound = bind(graph(&[vector(2usize).into()], |b, x| {
        let constant = op(b, Op::Constant(literal), &[]);
        let window = Window::whole(&[2usize].into());
        vec![op(b, Op::SliceUpdate { window, combine: Combine::Add }, &[constant, x[0]])]
    }));
    let work = || {
        for x in 0..200 {
            assert_eq!(download(&bound.run(&mut [upload(&[x, -x])], &()).unwrap()[0]), [10 + x, 20 - x]);
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(work)));
}

#[test]
fn an_output_does_not_follow_shared_memory() {
    let mut memory = [1i64, 2];
    let start = memory.as_mut_ptr();
    // SAFETY: `memory` outlives the buffer.
    let shared =
        unsafe { pelton_cpu::share(start.cast(), &vector(2usize), &[1], pelton_cpu::Access::Writable, Box::new(())) };
    let outputs = bind(graph(&[vector(2usize).into()], |_, x| x.to_vec())).run(&mut [shared], &()).unwrap();
    // SAFETY: nothing reads it meanwhile.
    unsafe { start.write(7) };
    assert_eq!(download(&outputs[0]), [1, 2]);
}

#[test]
fn a_loop_collects_rows_to_stack() {
    let state = [number().into(), vector(2usize).into(), Type::List(vector(2usize)), vector(2usize).into()];
    let condition = graph(&state, |b, x| vec![with_constant(b, Op::Compare(CompareOp::Gt), x[0], 0)]);
    let body = graph(&state, |b, x| {
        let row = op(b, ADD, &[x[1], x[3]]);
        vec![with_constant(b, ADD, x[0], -1), row, node(b, NodeKind::List(ListOp::Push), &[x[2], row])]
    });
    let program = compile(graph(&[vector(1usize).into(), vector(2usize).into()], |b, x| {
        let count = op(b, Op::Reshape(Shape::default()), &[x[0]]);
        let empty = node(b, NodeKind::List(ListOp::Empty(vector(2usize))), &[]);
        let rows = b.push(NodeKind::Loop { condition, body }, &[count, x[1], empty, x[1]]).unwrap()[2];
        vec![node(b, NodeKind::List(ListOp::Stack(n())), &[rows])]
    }));
    let run = |n, count| program.bind(&with_n(n))?.run(&mut [upload(&[count]), upload(&[1, 10])], &());
    assert_eq!(download(&run(3, 3).unwrap()[0]), [2, 20, 3, 30, 4, 40]);
    assert_eq!(run(0, 0).unwrap()[0].ty, TensorType::new(DType::I64, [0usize, 2]));
    assert_eq!(run(3, 2).err().unwrap().to_string(), "list_stack: the list has 2 items, not 3");
}

/// Logs its calls, and answers with its argument reversed, unless that starts with 0.
#[derive(Default)]
struct Mirror(Mutex<Vec<usize>>);

impl Host for Mirror {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        self.0.lock().unwrap().push(function);
        let mut numbers = download(&arguments[0]);
        if numbers[0] == 0 {
            bail!(Runtime, "zero");
        }
        numbers.reverse();
        Ok(results.iter().map(|ty| Value { ty: ty.clone(), buffer: upload(&numbers) }).collect())
    }
}

#[test]
fn callbacks_run_in_order_before_inputs_change() {
    let bound = bind(graph(&[vector(2usize).into(), vector(2usize).into()], |b, x| {
        let window = Window::whole(&[2usize].into());
        let counter = with_constant(b, Op::SliceUpdate { window, combine: Combine::Add }, x[0], 1);
        let reversed = node(b, NodeKind::Callback { function: 7, results: vec![vector(2usize)] }, &[x[1]]);
        b.push(NodeKind::Callback { function: 3, results: vec![] }, &[reversed]).unwrap();
        vec![counter, reversed]
    }));
    let (host, mut inputs) = (Mirror::default(), [upload(&[5, 5]), upload(&[1, 0])]);
    assert_eq!(bound.run(&mut inputs, &host).err().unwrap().to_string(), "zero");
    assert_eq!(read(&inputs[0], 2), [5, 5]);
    inputs[1] = upload(&[1, 2]);
    assert_eq!(download(&bound.run(&mut inputs, &host).unwrap()[1]), [2, 1]);
    assert_eq!(read(&inputs[0], 2), [6, 6]);
    assert_eq!(*host.0.lock().unwrap(), [7, 3, 7, 3]);
}
