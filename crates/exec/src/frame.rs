//! The values that are alive while a schedule runs.

use std::sync::Arc;

use pelton_ir::{Result, bail};

use crate::{Definition, Use};

/// A value while a program runs.
#[derive(Clone)]
pub enum Item<T> {
    Tensor(T),
    List(Arc<Vec<T>>),
}

impl<T> Item<T> {
    pub fn into_tensor(self) -> Result<T> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::List(_) => bail!(Unsupported, "a program can return only tensors, not a list"),
        }
    }
}

/// The slots of one schedule. A slot is emptied at the last use of its value, which frees that value's memory.
pub struct Frame<T>(Vec<Option<Item<T>>>);

impl<T: Clone> Frame<T> {
    pub(crate) fn new(slot_count: usize) -> Self {
        Self(vec![None; slot_count])
    }

    #[inline]
    fn item(&self, value: Use) -> &Item<T> {
        self.0[value.slot as usize].as_ref().expect("a value lives until its last use")
    }

    /// Borrows an operand, which must be given to [`Frame::release`] afterwards.
    #[inline]
    pub fn tensor(&self, value: Use) -> &T {
        match self.item(value) {
            Item::Tensor(tensor) => tensor,
            Item::List(_) => unreachable!("graphs are well typed"),
        }
    }

    /// Moves the value out at its last use, and shares it before that.
    #[inline]
    pub fn take(&mut self, value: Use) -> Item<T> {
        let last = if value.is_last { self.0[value.slot as usize].take() } else { None };
        last.unwrap_or_else(|| self.item(value).clone())
    }

    /// Gives the slot `to` the tensor `from`, for the caller to change. Nothing moves if they are the same slot.
    #[inline]
    pub fn forward(&mut self, from: Use, to: u32) -> &mut T {
        if from.slot != to {
            self.0[to as usize] = Some(self.take(from));
        }
        match &mut self.0[to as usize] {
            Some(Item::Tensor(tensor)) => tensor,
            _ => unreachable!("graphs are well typed"),
        }
    }

    /// Drops the values whose last use this is.
    #[inline]
    pub fn release(&mut self, values: &[Use]) {
        values.iter().filter(|value| value.is_last).for_each(|value| self.0[value.slot as usize] = None);
    }

    /// Keeps the item if anything will read it.
    #[inline]
    pub fn put(&mut self, value: Definition, item: Item<T>) {
        if let Some(slot) = value.slot {
            self.0[slot as usize] = Some(item);
        }
    }

    pub(crate) fn put_all(&mut self, values: &[Definition], items: impl IntoIterator<Item = Item<T>>) {
        values.iter().zip(items).for_each(|(&value, item)| self.put(value, item));
    }

    /// Shares the items, but only those that will be read.
    pub(crate) fn lend(&mut self, values: &[Definition], items: &[Item<T>]) {
        let read = values.iter().zip(items).filter(|(value, _)| value.slot.is_some());
        read.for_each(|(&value, item)| self.put(value, item.clone()));
    }
}
