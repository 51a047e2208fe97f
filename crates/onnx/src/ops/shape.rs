//! Reading a shape, and giving the same elements another one.

use pelton_tensor::trace::Relation;

use super::moving::{FIRST, moving};
use super::prelude::*;

pub const OPERATORS: &[Operator] = &[
    op("Expand", 2..=2, |_| moving(FIRST, one(expand))),
    op("Flatten", 1..=1, |a| moving(FIRST, flatten(a))),
    op("Identity", 1..=1, |_| one(|c| c.value(0).cloned())),
    op("Reshape", 2..=2, |a| moving(FIRST, reshape(a))),
    op("Shape", 1..=1, shape),
    op("Size", 1..=1, |_| {
        one(|c| Value::from_sizes(Shape::default(), vec![c.value(0)?.shape()?.element_count()], DType::I64))
    }),
    op("Squeeze", 1..=2, |a| moving(FIRST, squeeze(a))),
    op("Transpose", 1..=1, |a| {
        let (swaps, lowering) = (a.ints("perm").is_none_or(|order| order == [1, 0]), moving(FIRST, transpose(a)));
        values(move |c| {
            c.value(0)?.dequantized_transpose().filter(|_| swaps).map_or_else(|| lowering(c), |it| Ok(vec![it]))
        })
    }),
    op("Unsqueeze", 1..=2, |a| moving(FIRST, unsqueeze(a))),
];

fn shape(a: &Attributes<'_>) -> Lowering {
    let bounds = [a.int_or("start", 0), a.int_or("end", i64::MAX)];
    one(move |c| {
        let shape = c.value(0)?.shape()?;
        let rank = shape.len() as i64;
        let [start, end] = bounds.map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize);
        let sizes = shape[start..end.max(start)].to_vec();
        Value::from_sizes([sizes.len()].into(), sizes, DType::I64)
    })
}

fn expand(c: &Call<'_>) -> Result<Tensor> {
    let x = c.tensor(0)?;
    x.broadcast_to(x.shape().broadcast(&c.sizes(1)?.into_iter().collect())?)
}

fn flatten(a: &Attributes<'_>) -> Lowering {
    let axis = a.int_or("axis", 1);
    one(move |c| {
        let x = c.tensor(0)?;
        let (rows, columns) = x.shape().split_at(if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? });
        x.reshape([rows, columns].map(Shape::product))
    })
}

fn reshape(a: &Attributes<'_>) -> Lowering {
    let copies_zeros = !a.flag("allowzero");
    one(move |c| {
        let x = c.tensor(0)?;
        let Some(mut sizes) = c.value(1)?.known_sizes()? else {
            return reshape_by_data(&x, &c.tensor(1)?, copies_zeros);
        };
        for (axis, size) in sizes.iter_mut().enumerate() {
            let own = x.shape().get(axis);
            if copies_zeros && own != Some(size) && trace::decide(size, Relation::Zero) == Some(true) {
                *size = own.cloned().ok_or_else(|| error!(Value, "shape {} has no axis {axis} to copy", x.shape()))?;
            } else if trace::decide(&(&*size + 1), Relation::Zero) == Some(true) {
                *size = (-1i64).into();
            }
        }
        x.reshape_inferring(sizes.into_iter().collect())
    })
}

/// The program works out what 0 and -1 stand for, and then measures each size.
fn reshape_by_data(x: &Tensor, wanted: &Tensor, copies_zeros: bool) -> Result<Tensor> {
    let rank = trace::specialize(&wanted.shape().element_count())? as usize;
    ensure!(rank <= pelton_ir::MOST_DIMENSIONS, Value, "a shape cannot have {rank} dimensions");
    let own = (0..rank).map(|axis| x.shape().get(axis).filter(|_| copies_zeros).cloned().unwrap_or(Size::ZERO));
    let (own, wanted) = (Value::from_sizes([rank].into(), own.collect(), DType::I64)?.tensor()?, wanted.flat()?);
    let (sizes, is_inferred) = (wanted.unless(&wanted.eq(0)?, own)?, wanted.eq(-1)?);
    let rest = sizes.unless(&is_inferred, 1)?.fold(Reduction::Prod, 0)?;
    let sizes = sizes.unless(&is_inferred, integer(x.shape().element_count())?.floor_div(rest.maximum(1)?)?)?;
    x.reshape(&Value::from(sizes).sizes()?[..])
}

fn squeeze(a: &Attributes<'_>) -> Lowering {
    let fixed = a.ints("axes");
    one(move |c| {
        let x = c.tensor(0)?;
        let shape = x.shape();
        let axes = match c.ints_or(1, &fixed)?.filter(|axes| !axes.is_empty()) {
            Some(axes) => axes.iter().map(|&axis| x.axis(axis)).collect::<Result<Axes>>()?,
            None => {
                let if_one = |axis: usize| Ok(trace::holds(&(&shape[axis] - 1), Relation::Zero)?.then_some(axis));
                (0..x.rank()).filter_map(|axis| if_one(axis).transpose()).collect::<Result<_>>()?
            }
        };
        ensure!(
            axes.iter().all(|axis| shape[axis].may_equal(&Size::ONE)),
            Value,
            "the axes {axes:?} of shape {shape} are not all of size 1"
        );
        x.reshape(shape.reduced(axes, false))
    })
}

fn unsqueeze(a: &Attributes<'_>) -> Lowering {
    let fixed = a.ints("axes");
    a.require(fixed.is_some() || a.input_count() == 2, "Unsqueeze has no axes");
    one(move |c| {
        let (x, axes) = (c.tensor(0)?, c.ints_or(1, &fixed)?.ok_or_else(|| error!(Value, "it has no axes"))?);
        let rank = x.rank() + axes.len();
        ensure!(rank <= pelton_ir::MOST_DIMENSIONS, Value, "a shape cannot have {rank} dimensions");
        let added = axes.iter().map(|&axis| axis_among(axis, rank)).collect::<Result<Axes>>()?;
        ensure!(added.iter().count() == axes.len(), Value, "the axes {axes:?} name an axis twice");
        x.reshape(added.iter().fold(x.shape().clone(), |shape, axis| shape.merged(axis..axis)))
    })
}

fn transpose(a: &Attributes<'_>) -> Lowering {
    let order = a.counts("perm", 0);
    one(move |c| c.tensor(0).and_then(|x| x.permute(&order.clone().unwrap_or_else(|| (0..x.rank()).rev().collect()))))
}
