//! Sequences and optionals.

use super::limits::check_parts;
use super::movement::{cut, equal_parts};
use super::moving::{FIRST, moving};
use super::prelude::*;
use crate::value::Sequence;

pub const OPERATORS: &[Operator] = &[
    op("ConcatFromSequence", 1..=1, concatenated),
    op("Optional", 0..=1, |a| {
        // An empty optional or sequence needs no type here.
        a.accept("type");
        one(|c| Ok(c.get(0).cloned().unwrap_or(Value::Absent)))
    }),
    op("OptionalGetElement", 1..=1, |_| {
        one(|c| present(c).cloned().ok_or_else(|| error!(Value, "the optional is empty")))
    }),
    op("OptionalHasElement", 0..=1, |_| one(|c| Tensor::full(TensorType::scalar(DType::Bool), present(c).is_some()))),
    op("SequenceAt", 2..=2, |_| one(|c| items(c, 0).and_then(|items| item_at(items, position(c, 1, items.len(), 0)?)))),
    op("SequenceConstruct", 1..=ANY, |_| one(|c| c.values_from(0).map(sequence))),
    op("SequenceEmpty", 0..=0, |a| {
        a.accept("dtype");
        one(|_| Ok(sequence(Vec::new())))
    }),
    op("SequenceErase", 1..=2, |_| one(erase)),
    op("SequenceInsert", 2..=3, |_| one(insert)),
    op("SequenceLength", 1..=1, |_| one(|c| integer(items(c, 0)?.len()))),
    op("SequenceMap", 1..=ANY, map).giving(ANY),
    op("SplitToSequence", 1..=2, split),
];

fn sequence(items: Vec<Value>) -> Value {
    Value::Sequence(items.into_iter().collect())
}

fn present<'a>(c: &'a Call<'_>) -> Option<&'a Value> {
    c.get(0).filter(|value| !matches!(value, Value::Absent))
}

fn items<'a>(c: &'a Call<'_>, input: usize) -> Result<&'a Sequence> {
    match c.value(input)? {
        Value::Sequence(items) => Ok(items),
        other => bail!(DType, "needs a sequence, not {}", other.describe()),
    }
}

/// A place among `len` items, or in the `spare` one after them. It is the last unless the input says otherwise.
fn position(c: &Call<'_>, input: usize, len: usize, spare: i64) -> Result<usize> {
    let (len, given) = (len as i64, c.maybe(input, Call::int)?);
    let at = given.map_or(len + spare - 1, |at| if at < 0 { at + len } else { at });
    ensure!((0..len + spare).contains(&at), Index, "a sequence of {len} has no position {}", given.unwrap_or(at));
    Ok(at as usize)
}

fn item_at(items: &Sequence, at: usize) -> Result<Value> {
    items.get(at).cloned().ok_or_else(|| error!(Index, "a sequence of {} has no position {at}", items.len()))
}

fn erase(c: &Call<'_>) -> Result<Value> {
    let mut items = items(c, 0)?.to_vec();
    items.remove(position(c, 1, items.len(), 0)?);
    Ok(sequence(items))
}

fn insert(c: &Call<'_>) -> Result<Value> {
    let (items, item) = (items(c, 0)?, c.value(1)?);
    let at = position(c, 2, items.len(), 1)?;
    if at == items.len() {
        return Ok(Value::Sequence(items.appended(item)));
    }
    Ok(Value::Sequence(items.iter().take(at).chain([item]).chain(items.iter().skip(at)).cloned().collect()))
}

fn concatenated(a: &Attributes<'_>) -> Lowering {
    let (axis, adds_axis) = (a.required("axis", Attributes::int), a.flag("new_axis"));
    one(move |c| {
        let items = &items(c, 0)?.to_vec();
        if adds_axis { stacked(c, items, axis) } else { joined(c, items, move |parts| concat(parts, axis)) }
    })
}

/// Along a new axis.
pub fn stacked(c: &Call<'_>, items: &[Value], axis: i64) -> Result<Value> {
    joined(c, items, move |parts| stack(parts, axis_among(axis, parts[0].rank() + 1)?))
}

/// Lets `join` take items of any kind of element.
fn joined(
    c: &Call<'_>,
    items: &[Value],
    join: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Value> {
    ensure!(!items.is_empty(), Value, "an empty sequence cannot be joined");
    let join = moving(|_| true, one(move |c| join(&c.tensors()?)));
    Ok(join(&Call::new(items.iter().cloned().map(Some).collect(), c.context))?.remove(0))
}

fn split(a: &Attributes<'_>) -> Lowering {
    let (axis, keeps) = (a.int_or("axis", 0), a.flag_or("keepdims", true));
    let parts = several(move |c| {
        let (x, given) = (c.tensor(0)?, c.maybe(1, Call::sizes)?);
        let axis = x.axis(axis)?;
        if let Some(lens) =
            given.as_ref().filter(|_| c.get(1).is_some_and(|lens| lens.shape().is_ok_and(|shape| !shape.is_empty())))
        {
            return cut(&x, axis, lens);
        }
        let (len, each) = (&x.shape()[axis], given.as_ref().map_or(Ok(1), |each| trace::specialize(&each[0]))?);
        ensure!(each > 0, Value, "cannot split into parts of {each}");
        let count = check_parts(&len.ceil_div(each), "tensors in a sequence")?;
        let parts = cut(&x, axis, &equal_parts(len, &each.into(), count))?;
        if keeps || given.is_some() { Ok(parts) } else { parts.iter().map(|part| part.at(axis, 0usize)).collect() }
    });
    let parts = moving(FIRST, parts);
    one(move |c| parts(c).map(sequence))
}

fn map(a: &Attributes<'_>) -> Lowering {
    let body = a.graph("body");
    values(move |c| {
        let (len, inputs) = (items(c, 0)?.len(), c.values_from(0)?);
        let mut outputs = vec![Vec::new(); body.outputs];
        for at in 0..len {
            let item = |input: &Value| match input {
                Value::Sequence(items) if items.len() != len => {
                    bail!(Value, "the sequences have {len} and {} items", items.len())
                }
                Value::Sequence(items) => item_at(items, at),
                _ => Ok(input.clone()),
            };
            let results = c.context.run(body.position, inputs.iter().map(item).collect::<Result<_>>()?)?;
            outputs.iter_mut().zip(results).for_each(|(output, result)| output.push(result));
        }
        Ok(outputs.into_iter().map(sequence).collect())
    })
}
