//! Operations on lists of tensors. A list that nobody else holds grows in place.

use std::sync::Arc;

use pelton_ir::{ListOp, Result, Size, TensorType, ensure, error};

use crate::{Backend, Frame, Instruction, Item};

/// `ty` is the type of the result, or of its items.
pub(crate) fn run<B: Backend>(
    op: &ListOp,
    step: &Instruction<B>,
    ty: &TensorType,
    frame: &mut Frame<B::Tensor>,
) -> Result<Item<B::Tensor>> {
    let mut list = match step.operands.first().map(|&list| frame.take(list)) {
        None => Arc::default(),
        Some(Item::List(list)) => list,
        Some(Item::Tensor(_)) => unreachable!("graphs are well typed"),
    };
    let len = list.len();
    // Items are checked when they are read, because a size that a loop measures can differ from item to item.
    Ok(match op {
        ListOp::Empty(_) => Item::List(list),
        ListOp::Push => {
            let items = Arc::make_mut(&mut list);
            ensure!(items.try_reserve(1).is_ok(), Memory, "there is no memory for more than {len} items");
            items.push(frame.take(step.operands[1]).into_tensor()?);
            Item::List(list)
        }
        ListOp::Len => Item::Tensor(B::upload(&step.place, ty, &(len as i64).to_ne_bytes())?),
        ListOp::Get => {
            let position = step.scalar(frame.take(step.operands[1]))?;
            let item = usize::try_from(position).ok().and_then(|at| list.get(at));
            let item = item.ok_or_else(|| error!(Index, "a list of {len} has no item {position}"))?;
            B::check_type(item, ty)?;
            Item::Tensor(item.clone())
        }
        ListOp::Stack(_) => {
            let (rows, row) = (&ty.shape[0], TensorType::new(ty.dtype, &ty.shape[1..]));
            ensure!(*rows == Size::from(len), Value, "the list has {len} items, not {rows}");
            list.iter().try_for_each(|item| B::check_type(item, &row))?;
            Item::Tensor(if len == 0 { B::upload(&step.place, ty, &[]) } else { B::stack(&step.place, &list, ty) }?)
        }
    })
}
