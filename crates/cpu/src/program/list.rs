//! Lists of tensors. A list that nobody else holds grows in place.

use std::sync::Arc;

use pelton_ir::{ListOp, Result, Size, Span, TensorType, Window, bail, ensure, error};

use super::run::{Frame, Item};
use super::schedule::Use;
use crate::map;
use crate::ops::creation;
use crate::view::{Output, View};

/// `result` is the type of the result, or of its items.
pub(super) fn run(op: &ListOp, frame: &mut Frame, operands: &[Use], result: &TensorType) -> Result<Item> {
    let mut list = match operands.first().map(|&list| frame.take(list)) {
        None => Arc::default(),
        Some(Item::List(list)) => list,
        Some(Item::Tensor(_)) => unreachable!("graphs are well typed"),
    };
    let tensor = match op {
        ListOp::Empty(_) => return Ok(Item::List(list)),
        ListOp::Push => {
            let items = Arc::make_mut(&mut list);
            if items.try_reserve(1).is_err() {
                bail!(Memory, "list_push: there is no memory for more than {} items", items.len());
            }
            items.push(frame.take(operands[1]).into_tensor()?);
            return Ok(Item::List(list));
        }
        ListOp::Len => creation::from_bytes(result, &(list.len() as i64).to_ne_bytes()),
        ListOp::Get => {
            get(&list, frame.tensor(operands[1]).data()[0], result).map_err(|error| error.within("list_get"))
        }
        ListOp::Stack(_) => stack(&list, result).map_err(|error| error.within("list_stack")),
    };
    tensor.map(Item::Tensor)
}

fn get(items: &[View], position: i64, ty: &TensorType) -> Result<View> {
    let item = usize::try_from(position).ok().and_then(|at| items.get(at));
    let item = item.ok_or_else(|| error!(Index, "a list of {} has no item {position}", items.len()))?;
    // A size that a loop measures can differ from item to item.
    item.check_type(ty)?;
    Ok(item.clone())
}

fn stack(items: &[View], ty: &TensorType) -> Result<View> {
    let (len, item_type) = (&ty.shape[0], TensorType::new(ty.dtype, &ty.shape[1..]));
    ensure!(*len == Size::from(items.len()), Value, "the list has {} items, not {len}", items.len());
    let mut output = Output::of(ty)?;
    let mut row = Window::whole(&ty.shape);
    for (position, item) in items.iter().enumerate() {
        item.check_type(&item_type)?;
        row[0] = Span::new(position, Size::ONE);
        map::copy(item, &output.place().within(&row));
    }
    Ok(output.finish())
}
