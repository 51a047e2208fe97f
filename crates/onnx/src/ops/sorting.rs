//! The operators that sort: TopK and Unique.

use pelton_ops::searching::{self, EqualRows};

use super::limits::check_parts;
use super::prelude::*;
use crate::value::Table;

pub const OPERATORS: &[Operator] = &[op("TopK", 1..=2, top_k).giving(2), op("Unique", 1..=1, unique).giving(4)];

fn top_k(a: &Attributes<'_>) -> Lowering {
    let fixed = (a.opset < 10).then(|| a.required("k", Attributes::int));
    let (axis, is_largest) = (a.int_or("axis", -1), a.flag_or("largest", true));
    // The results are always sorted, which also suits a node that asks for no order.
    a.accept("sorted");
    several(move |c| {
        let (x, count) = (c.tensor(0)?, fixed.map_or_else(|| c.size(1), |k| Ok(k.into()))?);
        let axis = x.axis(axis)?;
        ensure!(
            !x.shape()[axis].surely_less(&count),
            Value,
            "axis {axis} of shape {} has no {count} elements",
            x.shape()
        );
        Ok(searching::top_k(&x, &count, axis, is_largest)?.into())
    })
}

fn unique(a: &Attributes<'_>) -> Lowering {
    let (axis, is_sorted) = (a.int("axis"), a.flag_or("sorted", true));
    let of_numbers = move |x: Tensor| -> Result<Vec<Value>> {
        let x = if axis.is_some() { x } else { x.flat()? };
        let axis = x.axis(axis.unwrap_or(0))?;
        let [firsts, inverse, counts] = distinct_rows(&x.move_axis(axis, 0)?.merge_axes(1..x.rank())?, is_sorted)?;
        Ok([x.take(&firsts, axis)?, firsts, inverse, counts].map(Value::Tensor).into())
    };
    values(move |c| {
        let Value::Strings(strings) = c.value(0)? else { return of_numbers(c.tensor(0)?) };
        // Each string is replaced by its rank, which is its first position among the sorted strings.
        let mut sorted = Vec::from_iter(strings.items());
        sorted.sort();
        let rank = |item| sorted.partition_point(|other| *other < item) as i64;
        let ranks: Vec<_> = strings.items().iter().map(rank).collect();
        let mut results = of_numbers(Tensor::from_slice(&ranks, strings.shape().clone())?)?;
        let distinct = results[0].tensor()?;
        let items = distinct.to_vec::<u64>()?.into_iter().map(|rank| sorted[rank as usize].clone());
        results[0] = Value::Strings(Table::new(distinct.shape().clone(), items.collect())?);
        Ok(results)
    })
}

/// Where each distinct row is first, which of them each row is, and how often each occurs.
fn distinct_rows(rows: &Tensor, is_sorted: bool) -> Result<[Tensor; 3]> {
    let [len, columns] = rows.sizes("the rows")?;
    let columns = if len == Size::ZERO { 0 } else { check_parts(&columns, "elements in each slice")? };
    let runs = EqualRows::of(rows, columns)?;
    let (firsts, inverse, counts) = (runs.firsts()?, runs.inverse()?, runs.counts()?);
    if is_sorted {
        return Ok([firsts, inverse, counts]);
    }
    let by_appearance = firsts.argsort(0, false)?;
    Ok([
        firsts.take(&by_appearance, 0)?,
        by_appearance.argsort(0, false)?.take(&inverse, 0)?,
        counts.take(&by_appearance, 0)?,
    ])
}
