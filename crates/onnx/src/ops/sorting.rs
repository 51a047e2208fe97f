//! The operators that sort: TopK and Unique.

use pelton_ops::searching::{self, EqualRows};

use super::limits::check_parts;
use super::prelude::*;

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
    values(move |c| {
        // Strings stand in order as their ranks do.
        let strings =
            if let Value::Strings(strings) = c.value(0)? { Some(super::text::Ranks::of(strings)) } else { None };
        let x = strings.as_ref().map_or_else(|| c.tensor(0), super::text::Ranks::tensor)?;
        let x = if axis.is_some() { x } else { x.flat()? };
        let axis = x.axis(axis.unwrap_or(0))?;
        let [firsts, inverse, counts] = distinct_rows(&x.move_axis(axis, 0)?.merge_axes(1..x.rank())?, is_sorted)?;
        let items = x.take(&firsts, axis)?;
        let items = strings.map_or(Ok(items.clone().into()), |ranks| ranks.strings(&items))?;
        Ok(vec![items, firsts.into(), inverse.into(), counts.into()])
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
