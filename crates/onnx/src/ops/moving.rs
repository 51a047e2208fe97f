//! Lets an operator that only moves elements about move any kind: codes, strings and symbolic sizes.
//!
//! For the last two it moves the positions of the elements, which then pick from the originals.

use super::limits::check_room;
use super::prelude::*;
use super::straight_through::carrying;
use crate::value::{MOST_SIZES, Table};

/// Which inputs hold the elements.
pub type Data = fn(usize) -> bool;
pub const FIRST: Data = |input| input == 0;
pub const FIRST_AND_THIRD: Data = |input| input == 0 || input == 2;

pub fn moving(is_data: Data, lowering: Lowering) -> Lowering {
    let on_any_kind = values(move |c| {
        let data =
            || c.inputs.iter().enumerate().filter(|(at, _)| is_data(*at)).filter_map(|(_, input)| input.as_ref());
        let Some(special) =
            data().find(|value| matches!(value, Value::Codes(..) | Value::Strings(_) | Value::Sizes(..)))
        else {
            return lowering(c);
        };
        let element = special.element()?;
        let is_alike = data().all(|value| value.element().ok() == Some(element));
        let with_data = |change: &mut dyn FnMut(&Value) -> Result<Tensor>| {
            lowering(&c.with_changed(is_data, change)?)?.iter().map(Value::tensor).collect::<Result<Vec<_>>>()
        };
        match element {
            Element::Plain(dtype) => {
                let is_known = |value: &Value| matches!(value, Value::Tensor(x) if !x.is_traced());
                let is_small = |value: &Value| {
                    value.shape().is_ok_and(|shape| shape.element_count().surely_at_most(&MOST_SIZES.into()))
                };
                let suits = |(at, input): (usize, &Option<Value>)| match input {
                    Some(value) if is_data(at) => {
                        matches!(value, Value::Sizes(..)) || (is_known(value) && is_small(value))
                    }
                    other => other.as_ref().is_none_or(is_known),
                };
                if !is_alike || !c.inputs.iter().enumerate().all(suits) {
                    return lowering(c);
                }
                let mut pool = Pool(vec![Size::ZERO]);
                let moved = with_data(&mut |value| pool.add(&value.sizes()?, value.shape()?))?;
                if moved.iter().any(|x| x.is_traced() || x.ty().known_elements() > MOST_SIZES) {
                    return lowering(c);
                }
                moved.iter().map(|x| Value::from_sizes(x.shape().clone(), pool.pick(x, |_| 0)?, dtype)).collect()
            }
            _ if !is_alike => bail!(DType, "cannot mix {element} with another type"),
            Element::Narrow(narrow) => {
                let moved = with_data(&mut |value| {
                    if let Value::Codes(x, _) = value { Ok(x.clone()) } else { value.tensor() }
                })?;
                Ok(moved.into_iter().map(|codes| Value::Codes(codes, narrow)).collect())
            }
            Element::String => {
                let mut pool = Pool(vec![String::new()]);
                let moved = with_data(&mut |value| pool.add(super::text::strings(value)?.items(), value.shape()?))?;
                moved
                    .iter()
                    .map(|x| Ok(Value::Strings(Table::new(x.shape().clone(), pool.pick(x, String::len)?)?)))
                    .collect()
            }
        }
    });
    carrying(is_data, on_any_kind)
}

/// The elements that positions pick from. The first is the one that padding with zeros gives.
struct Pool<T>(Vec<T>);

impl<T: Clone> Pool<T> {
    fn add(&mut self, items: &[T], shape: &Shape) -> Result<Tensor> {
        let positions: Vec<_> = (self.0.len() as i64..).take(items.len()).collect();
        self.0.extend_from_slice(items);
        Tensor::from_slice(&positions, shape.clone())
    }

    fn pick(&self, positions: &Tensor, heap_bytes: fn(&T) -> usize) -> Result<Vec<T>> {
        ensure!(!positions.is_traced(), Unsupported, "cannot be compiled, since it moves strings");
        check_room(positions.shape(), size_of::<T>(), 0)?;
        let item = |at: u64| self.0.get(at as usize).ok_or_else(|| error!(DType, "cannot pad with a number here"));
        let items = positions.to_vec()?.into_iter().map(item).collect::<Result<Vec<_>>>()?;
        check_room(positions.shape(), size_of::<T>(), items.iter().copied().map(heap_bytes).sum())?;
        Ok(items.into_iter().cloned().collect())
    }
}
