//! Branches, loops and lists. A list is a tensor with its items along a first axis, which more runtimes can handle than
//! a sequence.

use pelton_compiler::Uses;
use pelton_ir::{DType, Graph, ListOp, NodeKind, Size, TensorType, Type, ValueId};

use super::builder::{Attribute, Builder};
use super::walk;
use super::wire::Wire;

fn stacked(item: &TensorType, len: &Size) -> TensorType {
    TensorType::new(item.dtype, item.shape.spliced(0..0, std::slice::from_ref(len)))
}

/// A value that a node or a subgraph is about to define. [`count_items`] must follow that.
fn declare<'a>(builder: &'a Builder, stem: &str, ty: &Type) -> Wire<'a> {
    match ty {
        Type::Tensor(ty) => builder.fresh(stem, ty.clone()),
        Type::List(item) => builder.fresh(stem, stacked(item, &builder.unknown_size())),
    }
}

fn count_items(wires: &[Wire<'_>]) {
    wires.iter().for_each(|wire| wire.builder.read_sizes(*wire));
}

pub(super) fn list<'a>(builder: &'a Builder, op: &ListOp, operands: &[Wire<'a>]) -> Wire<'a> {
    match op {
        ListOp::Empty(item) => builder.full(0, &stacked(item, &Size::ZERO)),
        ListOp::Push => Wire::concat(&[operands[0], operands[1].reshape(operands[1].shape().merged(0..0))], 0),
        ListOp::Get => operands[0].take(operands[1], 0),
        ListOp::Len => builder.number(operands[0].shape()[0].clone(), DType::I64),
        ListOp::Stack(len) => operands[0].reshape(operands[0].shape().with(0, len.clone())),
    }
}

pub(super) fn cond<'a>(builder: &'a Builder, [if_true, if_false]: [&Graph; 2], operands: &[Wire<'a>]) -> Vec<Wire<'a>> {
    let branch =
        |name, graph| Attribute::graph(name, builder.subgraph(&[], || walk::graph(builder, graph, &operands[1..])));
    let attributes = vec![branch("then_branch", if_true), branch("else_branch", if_false)];
    let outputs: Vec<_> =
        if_true.outputs().iter().map(|&value| declare(builder, "If", if_true.type_of(value))).collect();
    builder.push("If", &operands[..1], attributes, &outputs);
    count_items(&outputs);
    outputs
}

/// The item that each step pushes on the list at `position`, if neither region does anything else with that list.
fn collected(condition: &Graph, body: &Graph, position: usize) -> Option<ValueId> {
    let (own, next) = (body.inputs()[position], body.outputs()[position]);
    matches!(body.type_of(own), Type::List(_)).then_some(())?;
    let uses = Uses::of(body);
    let push = &body.nodes()[uses.sole_reader(own)?];
    let is_unread = uses.count(next) == 1 && Uses::of(condition).count(condition.inputs()[position]) == 0;
    (push.kind == NodeKind::List(ListOp::Push) && push.outputs[0] == next && is_unread).then(|| push.inputs[1])
}

/// A list that only grows is a scan output, and the rest of the state is carried.
pub(super) fn repeat<'a>(
    builder: &'a Builder,
    condition: &Graph,
    body: &Graph,
    operands: &[Wire<'a>],
) -> Vec<Wire<'a>> {
    let count = body.outputs().len();
    let items: Vec<_> = (0..count).map(|position| collected(condition, body, position)).collect();
    let (carried, lists): (Vec<_>, Vec<_>) = (0..count).partition(|&position| items[position].is_none());
    let declare_all = |stem, positions: &[usize]| -> Vec<_> {
        positions.iter().map(|&position| declare(builder, stem, body.type_of(body.inputs()[position]))).collect()
    };
    let with_state = |state: &[Wire<'a>]| {
        let mut all = operands.to_vec();
        carried.iter().zip(state).for_each(|(&position, &wire)| all[position] = wire);
        all
    };
    let goes_on = |state: &[Wire<'a>]| walk::graph(builder, condition, &with_state(state))[0];

    let counters = [("step", DType::I64), ("goes_on", DType::Bool)];
    let counters = counters.map(|(stem, dtype)| builder.fresh(stem, TensorType::scalar(dtype)));
    let state = declare_all("state", &carried);
    let step = builder.subgraph(&[&counters[..], &state].concat(), || {
        count_items(&state);
        let walk = walk::Walk::through(builder, body, &with_state(&state));
        let nexts: Vec<_> = carried.iter().map(|&position| walk.wire(body.outputs()[position])).collect();
        let pushed = items.iter().flatten().map(|&item| walk.wire(item));
        [goes_on(&nexts)].into_iter().chain(nexts.iter().copied()).chain(pushed).collect()
    });
    let starts: Vec<_> = carried.iter().map(|&position| operands[position]).collect();
    let (lasts, stacks) = (declare_all("Loop", &carried), declare_all("Loop", &lists));
    let (inputs, outputs) =
        ([&[builder.omitted(), goes_on(&starts)], &starts[..]].concat(), [&lasts[..], &stacks].concat());
    builder.push("Loop", &inputs, vec![Attribute::graph("body", step)], &outputs);
    count_items(&outputs);

    let mut results = with_state(&lasts);
    for (&position, stack) in lists.iter().zip(stacks) {
        // After no steps, a runtime cannot know the shape of the items.
        let shaped = stack.known_as([builder.unknown_size()].into()).reshape(stack.shape());
        results[position] = Wire::concat(&[operands[position], shaped], 0);
    }
    results.truncate(count);
    results
}
