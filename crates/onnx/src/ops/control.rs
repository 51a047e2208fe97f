//! Branches and loops.

use std::cell::Cell;

use pelton_tensor::control;

use super::limits::check_steps;
use super::prelude::*;
use super::sequence::stacked;
use super::sizes::decided;
use super::straight_through::{from_carriers, to_carriers};
use super::{Declared, Signature};
use crate::value::Table;

pub const OPERATORS: &[Operator] = &[
    op("If", 1..=1, branch).giving(ANY),
    op("Loop", 0..=ANY, repeat).giving(ANY),
    op("Scan", 1..=ANY, scan).giving(ANY),
];

fn branch(a: &Attributes<'_>) -> Lowering {
    let branches = [a.graph("then_branch"), a.graph("else_branch")];
    let fits = |branch: &Signature| branch.inputs == 0 && branch.outputs == a.output_count();
    a.require(branches.iter().all(fits), "the branches of an If must take nothing, and give as many outputs as it has");
    values(move |c| {
        let run = |side: usize| c.context.run(branches[side].position, Vec::new());
        match decided(c.value(0)?)? {
            Some(holds) => run(usize::from(!holds)),
            None => {
                let declared = c.context.declared_outputs(branches[0].position);
                let carriers = |side: usize| to_carriers(&run(side)?, declared);
                from_carriers(&control::cond(&c.tensor(0)?, [&|| carriers(0), &|| carriers(1)])?, declared)
            }
        }
    })
}

fn flag(value: bool) -> Result<Tensor> {
    Tensor::full(TensorType::scalar(DType::Bool), value)
}

fn repeat(a: &Attributes<'_>) -> Lowering {
    let (body, carried) = (a.graph("body"), a.input_count().saturating_sub(2));
    a.require(body.inputs == carried + 2 && body.outputs > carried, "the body of a Loop does not suit its inputs");
    values(move |c| {
        let state = c.values_from(2)?;
        // A loop node needs tensors that keep their shapes. For anything else, the steps are written out.
        let as_node = trace::is_active().then(|| loop_node(c, body, &state));
        match as_node {
            Some(Err(error)) if error.host().is_none() => step_by_step(c, body, state).map_err(|_| error),
            Some(results) => results,
            None => step_by_step(c, body, state),
        }
    })
}

/// Runs the body of a Loop once. It gets its counter and its condition with as many axes as it declares.
fn turn(c: &Call<'_>, body: Signature, counter: &Tensor, condition: &Tensor, state: Vec<Value>) -> Result<Vec<Value>> {
    let as_declared = |(x, declared): (&Tensor, &Declared)| match &declared.lens {
        Some(lens) => x.reshape(lens.iter().map(|_| Size::ONE).collect::<Shape>()).map(Value::Tensor),
        None => Ok(x.clone().into()),
    };
    let leading = [counter, condition].into_iter().zip(c.context.declared_inputs(body.position)).map(as_declared);
    c.context.run(body.position, leading.chain(state.into_iter().map(Ok)).collect::<Result<_>>()?)
}

/// What a loop has collected after no steps. A trace of `step` tells the shapes, without the effects of a step that was
/// not meant to run. If it fails, they are as the body declares them, with zero for an open size, as in ONNX Runtime.
fn nothing_collected(declared: &[Declared], step: impl FnOnce() -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    let items = match discarded_trace(step) {
        Err(error) if error.host().is_some() => return Err(error),
        items => items.unwrap_or_default(),
    };
    let empty = |(at, declared): (usize, &Declared)| {
        let (element, lens) = match items.get(at) {
            Some(item) => (item.element()?, item.shape()?.iter().map(|len| trace::specialize(len).ok()).collect()),
            None => (declared.element.unwrap_or(Element::FLOAT), declared.lens.clone().unwrap_or_default()),
        };
        let shape: Shape = [0].into_iter().chain(lens.into_iter().map(|len| len.unwrap_or(0))).collect();
        Ok(match element {
            Element::Plain(dtype) => zeros(dtype, shape)?.into(),
            Element::Narrow(narrow) => Value::Codes(zeros(DType::U8, shape)?, narrow),
            Element::String => Value::Strings(Table::new(shape, Vec::new())?),
        })
    };
    declared.iter().enumerate().map(empty).collect()
}

/// Traces `work` and throws the trace away, so only the types of the results can be used.
fn discarded_trace(work: impl FnOnce() -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    /// Enough for the arithmetic on shapes, which must be done at once for later shapes to be known.
    const FOLDING_BYTES: usize = 1 << 20;
    if trace::is_active() {
        return work();
    }
    let mut results = Vec::new();
    trace::trace(|| {
        results = trace::folding(FOLDING_BYTES, work)?;
        Ok(Vec::new())
    })?;
    Ok(results)
}

/// In a trace, a tensor of this type whose value nothing looks at.
fn unknown(ty: TensorType) -> Result<Tensor> {
    trace::folding(0, || Tensor::full(ty, 0))
}

fn step_by_step(c: &Call<'_>, body: Signature, mut state: Vec<Value>) -> Result<Vec<Value>> {
    let (limit, carried) = (c.maybe(0, Call::int)?.unwrap_or(i64::MAX), state.len());
    let mut goes_on = c.get(1).cloned().map_or_else(|| flag(true).map(Value::Tensor), Ok)?;
    let mut stacks = vec![Vec::new(); body.outputs - 1 - carried];
    for number in 0..limit {
        if !decided(&goes_on)?
            .ok_or_else(|| error!(Unsupported, "cannot be compiled, since its end depends on data"))?
        {
            break;
        }
        state = turn(c, body, &integer(number)?, &goes_on.tensor()?, state)?;
        goes_on = state.remove(0);
        stacks.iter_mut().zip(state.split_off(carried)).for_each(|(stack, item)| stack.push(item));
    }
    let collected = if stacks.first().is_some_and(Vec::is_empty) {
        let trial = || {
            let counter = unknown(TensorType::scalar(DType::I64))?;
            Ok(turn(c, body, &counter, &goes_on.tensor()?, state.clone())?.split_off(1 + carried))
        };
        nothing_collected(&c.context.declared_outputs(body.position)[1 + carried..], trial)?
    } else {
        stacks.iter().map(|items| stacked(c, items, 0)).collect::<Result<_>>()?
    };
    Ok([state, collected].concat())
}

fn loop_node(c: &Call<'_>, body: Signature, state: &[Value]) -> Result<Vec<Value>> {
    let declared = &c.context.declared_outputs(body.position)[1..];
    let state = to_carriers(state, declared)?;
    let limit = c.optional(0)?.map_or_else(|| integer(i64::MAX), |limit| limit.scalar())?;
    let first_flag = c.optional(1)?.map_or_else(|| flag(true), Ok)?;
    let is_true = |value: &Value| matches!(value.known_number(), Some(Scalar::Int(1)));
    let never_stops = Cell::new(false);
    let step = |state: &[Tensor]| {
        // The body runs only while its condition holds.
        let holds = Tensor::full(first_flag.ty().clone(), true)?;
        let results = turn(c, body, &state[0], &holds, from_carriers(&state[2..], declared)?)?;
        never_stops.set(is_true(&results[0]) && c.get(1).is_none_or(is_true));
        Ok([vec![state[0].add(1)?, results[0].tensor()?.scalar()?], to_carriers(&results[1..], declared)?].concat())
    };
    let step_count =
        || Some(c.get(0).filter(|_| never_stops.get())?.known_sizes().ok()??.first()?.maximum(&Size::ZERO));
    let starts = [vec![integer(0usize)?, first_flag.scalar()?], state].concat();
    let results = control::collecting_loop(&|state| state[0].lt(&limit)?.and(&state[1]), &step, starts, &step_count)?;
    from_carriers(&results[2..], declared)
}

/// Where a scanned input or output has its steps, and whether they go backwards.
#[derive(Clone, Copy)]
struct Course(i64, bool);

fn courses(a: &Attributes<'_>, axes: &str, directions: &str, count: usize) -> Vec<Course> {
    let list = |name| {
        let given = a.ints(name).unwrap_or_else(|| vec![0; count]);
        a.require(given.len() == count, format_args!("the attribute {name:?} must have {count} elements"));
        given
    };
    list(axes).into_iter().zip(list(directions)).map(|(axis, direction)| Course(axis, direction != 0)).collect()
}

fn scan(a: &Attributes<'_>) -> Lowering {
    // Opset 8 has a batch axis in front of everything, and the lengths as its first input.
    let (body, has_batch) = (a.graph("body"), a.opset < 9);
    let (count, first) = (a.required("num_scan_inputs", Attributes::count).min(body.inputs), usize::from(has_batch));
    let carried = body.inputs - count;
    a.require(
        body.inputs + first == a.input_count() && body.outputs >= carried && count > 0,
        "the body of a Scan does not suit its inputs",
    );
    let ins = courses(a, "scan_input_axes", if has_batch { "directions" } else { "scan_input_directions" }, count);
    let outs = courses(a, "scan_output_axes", "scan_output_directions", body.outputs.saturating_sub(carried));
    let once = move |c: &Call<'_>, mut state: Vec<Tensor>| -> Result<Vec<Tensor>> {
        let turned = |x: Tensor, is_reversed: bool| if is_reversed { x.flip(0) } else { Ok(x) };
        let sequences = state
            .split_off(carried)
            .into_iter()
            .zip(&ins)
            .map(|(x, course)| turned(x.move_axis(x.axis(course.0)?, 0)?, course.1));
        let step = |state: &[Tensor], items: &[Tensor]| {
            let inputs = from_carriers(&[state, items].concat(), scan_inputs(c, body, carried))?;
            to_carriers(&c.context.run(body.position, inputs)?, c.context.declared_outputs(body.position))
        };
        let sequences = sequences.collect::<Result<Vec<_>>>()?;
        let mut results = if sequences.iter().all(|x| x.shape()[0] == Size::ZERO) {
            let item = |sequence: &Tensor| unknown(TensorType::new(sequence.dtype(), &sequence.shape()[1..]));
            let trial = || {
                let items = sequences.iter().map(item).collect::<Result<Vec<_>>>()?;
                Ok(step(&state, &items)?.drain(carried..).map(Value::Tensor).collect())
            };
            let collected = nothing_collected(&c.context.declared_outputs(body.position)[carried..], trial)?;
            state.into_iter().map(Ok).chain(collected.iter().map(Value::tensor)).collect::<Result<_>>()?
        } else {
            control::scan(&sequences, state, &step)?
        };
        for (x, course) in results[carried..].iter_mut().zip(&outs) {
            *x = turned(x.clone(), course.1)?.move_axis(0, x.axis(course.0)?)?;
        }
        Ok(results)
    };
    let by_row = move |c: &Call<'_>, inputs: Vec<Tensor>| -> Result<Vec<Tensor>> {
        if !has_batch {
            return once(c, inputs);
        }
        inputs[carried].check_rank_from(2, "a scanned input")?;
        let (batch, longest) =
            (check_steps(&inputs[carried].shape()[0], "rows of a batch")?, &inputs[carried].shape()[1]);
        let (lens, mut rows) = (c.maybe(0, Call::sizes)?, vec![Vec::new(); body.outputs]);
        for row in 0..batch {
            let len = lens
                .as_ref()
                .map_or(Some(longest), |lens| lens.get(row))
                .ok_or_else(|| error!(Value, "it has too few lengths"))?;
            let own = |(at, x): (usize, &Tensor)| {
                if at < carried { x.at(0, row) } else { x.at(0, row)?.part(0, Size::ZERO, len) }
            };
            let mut results = once(c, inputs.iter().enumerate().map(own).collect::<Result<_>>()?)?;
            for collected in &mut results[carried..] {
                *collected = collected.pad_axis(0, Size::ZERO, longest - len, 0.into())?;
            }
            rows.iter_mut().zip(results).for_each(|(parts, result)| parts.push(result));
        }
        rows.iter().map(|parts| stack(parts, 0)).collect()
    };
    values(move |c| {
        let results = by_row(c, to_carriers(&c.values_from(first)?, scan_inputs(c, body, carried))?)?;
        from_carriers(&results, c.context.declared_outputs(body.position))
    })
}

/// The state goes by what the body declares of its outputs, so that it leaves a step in the form in which it came.
fn scan_inputs<'a>(c: &Call<'a>, body: Signature, carried: usize) -> impl Iterator<Item = &'a Declared> {
    let (state, inputs) = (c.context.declared_outputs(body.position), c.context.declared_inputs(body.position));
    state[..carried].iter().chain(&inputs[carried..])
}
