//! The interpreter and placement, on devices that know nothing of control flow.

mod mock;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pelton_device::{Host, Program, Value};
use pelton_exec::placement::{Placed, Placement, compile};
use pelton_ir::{
    BinaryOp, Bindings, CompareOp, DType, Graph, GraphBuilder, ListOp, NodeKind, Op, Result, Size, Span, Symbol,
    TensorType, Type, ValueId, Window, ensure,
};

use self::mock::{Mock, numbers};

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);
const GREATER: Op = Op::Compare(CompareOp::Gt);

fn number() -> TensorType {
    TensorType::scalar(DType::I64)
}

fn n() -> Size {
    Symbol::new("n").into()
}

fn with_n(n: i64) -> Bindings {
    [(Symbol::new("n"), n)].into()
}

fn graph(inputs: &[Type], body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Vec<ValueId>) -> Arc<Graph> {
    let mut builder = GraphBuilder::default();
    let inputs: Vec<_> = inputs.iter().map(|ty| builder.input(ty.clone())).collect();
    let outputs = body(&mut builder, &inputs);
    Arc::new(builder.finish(&outputs))
}

fn op(builder: &mut GraphBuilder, op: Op, inputs: &[ValueId]) -> ValueId {
    builder.push(NodeKind::Op(op), inputs).unwrap()[0]
}

fn list(builder: &mut GraphBuilder, op: ListOp, inputs: &[ValueId]) -> ValueId {
    builder.push(NodeKind::List(op), inputs).unwrap()[0]
}

fn with_number(builder: &mut GraphBuilder, binary: Op, x: ValueId, value: i64) -> ValueId {
    let number = op(builder, Op::Full { value: value.into(), ty: number() }, &[]);
    op(builder, binary, &[x, number])
}

/// A host and an accelerator. Inputs and outputs are on the host, and every node's first choice is the accelerator.
struct Machine {
    cpu: Mock,
    card: Mock,
}

impl Machine {
    fn new() -> Self {
        Self { cpu: Mock::new("cpu"), card: Mock::new("card") }
    }

    fn place(&self, graph: &Arc<Graph>, may_fall_back: bool) -> Result<Placed> {
        let (cpu, card) = (self.cpu.handle(), self.card.handle());
        let [inputs, outputs, fallbacks] =
            [graph.inputs().len(), graph.outputs().len(), may_fall_back.into()].map(|count| vec![cpu.clone(); count]);
        let nodes = vec![card; graph.nodes().len()];
        compile(
            graph,
            &Placement {
                inputs: &inputs,
                outputs: &outputs,
                nodes: &nodes,
                fallbacks: &fallbacks,
                is_operation: false,
            },
            &cpu,
        )
    }

    fn compile(&self, graph: &Arc<Graph>) -> Arc<dyn Program> {
        self.place(graph, true).unwrap().program
    }

    /// Each input has one element. An error is given as its message.
    fn run(&self, program: &dyn Program, bindings: &Bindings, inputs: &[i64]) -> Result<Vec<Vec<i64>>, String> {
        let mut inputs: Vec<_> = inputs.iter().map(|&input| self.cpu.buffer(&[input])).collect();
        let outputs = program.bind(bindings).and_then(|bound| bound.run(&mut inputs, &()));
        let read = |output: &Value| {
            assert_eq!(numbers(&*output.buffer).device, "cpu");
            numbers(&*output.buffer).values.clone()
        };
        Ok(outputs.map_err(|error| error.to_string())?.iter().map(read).collect())
    }
}

/// `(x + x) * x + x`, whose product the accelerator lacks.
fn polynomial() -> Arc<Graph> {
    graph(&[number().into()], |b, x| {
        let twice = op(b, ADD, &[x[0], x[0]]);
        let product = op(b, MUL, &[twice, x[0]]);
        vec![op(b, ADD, &[product, x[0]])]
    })
}

#[test]
fn what_a_device_lacks_goes_to_a_fallback_with_copies_both_ways() {
    let machine = Machine::new();
    let Placed { program, report } = machine.place(&polynomial(), true).unwrap();
    assert_eq!(machine.run(&*program, &Bindings::new(), &[5]).unwrap(), [[55]]);
    assert_eq!((report["card"]["add"], report["cpu"]["multiply"]), (2, 1));
    let expected = "plan($0: int64() on cpu)
  $1 = copy($0) on card
  $2 = run($1) on card
    add
  $3 = copy($2) on cpu
  $4 = run($3, $0) on cpu
    multiply
  $5 = copy($4) on card
  $6 = run($5, $1) on card
    add
  $7 = copy($6) on cpu
  return $7
";
    assert_eq!(program.text(), expected);
    let refusal = machine.place(&polynomial(), false).err().unwrap().to_string();
    assert!(refusal.starts_with("multiply of (int64(), int64()) is not supported on card;"), "{refusal}");
}

#[test]
fn intermediate_values_are_donated_and_inputs_are_not() {
    let machine = Machine::new();
    machine.run(&*machine.compile(&polynomial()), &Bindings::new(), &[5]).unwrap();
    assert_eq!(["donated", "lent"].map(|how| machine.cpu.count(how)), [1, 1]);
    assert_eq!(["donated", "lent"].map(|how| machine.card.count(how)), [1, 2]);
}

#[test]
fn an_input_that_has_not_changed_is_copied_once() {
    let machine = Machine::new();
    let bound = machine.compile(&graph(&[number().into()], |b, x| vec![op(b, ADD, &[x[0], x[0]])]));
    let bound = bound.bind(&Bindings::new()).unwrap();
    let mut inputs = [machine.cpu.buffer(&[4])];
    (0..3).for_each(|_| assert_eq!(numbers(&*bound.run(&mut inputs, &()).unwrap()[0].buffer).values, [8]));
    assert_eq!(machine.card.count("upload"), 1);
    assert_eq!(numbers(&*bound.run(&mut [machine.cpu.buffer(&[7])], &()).unwrap()[0].buffer).values, [14]);
}

/// Counts down from its first input, and collects the square of each number above 2 and the others as they are.
fn countdown(finish: impl FnOnce(&mut GraphBuilder, ValueId, ValueId) -> Vec<ValueId>) -> Arc<Graph> {
    let (plain, state) = ([number().into()], [number().into(), Type::List(number())]);
    let if_true = graph(&plain, |b, x| vec![op(b, MUL, &[x[0], x[0]])]);
    let if_false = graph(&plain, |_, x| x.to_vec());
    let condition = graph(&state, |b, state| vec![with_number(b, GREATER, state[0], 0)]);
    let body = graph(&state, |b, state| {
        let is_large = with_number(b, GREATER, state[0], 2);
        let item = b.push(NodeKind::Cond { if_true, if_false }, &[is_large, state[0]]).unwrap()[0];
        vec![with_number(b, ADD, state[0], -1), list(b, ListOp::Push, &[state[1], item])]
    });
    graph(&[number().into(), number().into()], |b, inputs| {
        let empty = list(b, ListOp::Empty(number()), &[]);
        let items = b.push(NodeKind::Loop { condition, body }, &[inputs[0], empty]).unwrap()[1];
        finish(b, items, inputs[1])
    })
}

#[test]
fn a_loop_with_a_branch_collects_a_list() {
    let machine = Machine::new();
    let program = machine
        .compile(&countdown(|b, items, at| vec![list(b, ListOp::Len, &[items]), list(b, ListOp::Get, &[items, at])]));
    let run = |inputs: [i64; 2]| machine.run(&*program, &Bindings::new(), &inputs);
    assert_eq!(run([4, 1]).unwrap(), [[4], [9]]);
    assert_eq!(run([4, 2]).unwrap(), [[4], [2]]);
    assert_eq!(run([4, 4]).unwrap_err(), "list_get: a list of 4 has no item 4");
    assert_eq!(run([4, -1]).unwrap_err(), "list_get: a list of 4 has no item -1");
}

#[test]
fn a_list_is_stacked_on_its_device_if_it_has_the_declared_length() {
    let machine = Machine::new();
    let program = machine.compile(&countdown(|b, items, _| vec![list(b, ListOp::Stack(n()), &[items])]));
    let run = |n, count| machine.run(&*program, &with_n(n), &[count, 0]);
    assert_eq!(run(4, 4).unwrap(), [[16, 9, 2, 1]]);
    let compilations = machine.card.count("compile");
    assert_eq!(run(4, 4).unwrap(), [[16, 9, 2, 1]]);
    assert_eq!(machine.card.count("compile"), compilations);
    assert_eq!(run(0, 0).unwrap(), [[0; 0]]);
    assert_eq!(run(3, 2).unwrap_err(), "list_stack: the list has 2 items, not 3");
}

#[test]
fn a_measured_size_binds_the_segments_after_it_once_for_each_count() {
    let machine = Machine::new();
    let program = machine.compile(&graph(&[number().into()], |b, x| {
        b.push(NodeKind::Measure(Symbol::new("n")), x).unwrap();
        vec![op(b, Op::Iota { len: n() }, &[])]
    }));
    for count in [3, 0, 3, 2, 0] {
        assert_eq!(machine.run(&*program, &Bindings::new(), &[count]).unwrap(), [Vec::from_iter(0..count)]);
    }
    assert_eq!(machine.card.count("bind"), 3);
    assert_eq!(machine.run(&*program, &Bindings::new(), &[-1]).unwrap_err(), "measure: the size n cannot be -1");
    assert_eq!(machine.run(&*program, &with_n(2), &[3]).unwrap_err(), "measure: the size n is 2, so it cannot be 3");
}

#[test]
fn sizes_that_do_not_suit_a_branch_matter_only_if_it_runs() {
    let (machine, captures) = (Machine::new(), [TensorType::new(DType::I64, [n()]).into()]);
    let first_three = Op::Slice(Window::along(&[n()].into(), 0, Span::new(Size::ZERO, 3usize)));
    let if_true = graph(&captures, |b, x| vec![op(b, first_three, x)]);
    let if_false = graph(&captures, |b, _| vec![op(b, Op::Iota { len: 3usize.into() }, &[])]);
    let program = machine.compile(&graph(&[number().into(), captures[0].clone()], |b, x| {
        let flag = with_number(b, GREATER, x[0], 0);
        b.push(NodeKind::Cond { if_true, if_false }, &[flag, x[1]]).unwrap().to_vec()
    }));
    assert_eq!(machine.run(&*program, &with_n(1), &[0, 7]).unwrap(), [[0, 1, 2]]);
    assert!(machine.run(&*program, &with_n(1), &[1, 7]).unwrap_err().starts_with("slice: 3 positions"));
}

/// Allows this many steps of loops.
struct Patience(AtomicUsize);

impl Host for Patience {
    fn call(&self, function: usize, arguments: Vec<Value>, results: &[TensorType]) -> Result<Vec<Value>> {
        ().call(function, arguments, results)
    }

    fn may_repeat(&self) -> Result<()> {
        ensure!(self.0.fetch_sub(1, Relaxed) > 0, Runtime, "interrupted");
        Ok(())
    }
}

#[test]
fn the_host_is_asked_before_each_step_of_a_loop() {
    let machine = Machine::new();
    let program = machine.compile(&countdown(|b, items, _| vec![list(b, ListOp::Len, &[items])]));
    let (bound, mut inputs) = (program.bind(&Bindings::new()).unwrap(), [5, 0].map(|it| machine.cpu.buffer(&[it])));
    assert_eq!(bound.run(&mut inputs, &Patience(4.into())).err().unwrap().to_string(), "interrupted");
    assert_eq!(numbers(&*bound.run(&mut inputs, &Patience(5.into())).unwrap()[0].buffer).values, [5]);
}
