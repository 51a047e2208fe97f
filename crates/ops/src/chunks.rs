//! Works through an axis in chunks, where the whole of it would need intermediate values far larger than the result.

use pelton_tensor::{Handle, autograd, control};

use crate::prelude::*;

/// A chunk is sized so that its largest intermediate value has about this many elements.
const CHUNK_ELEMENTS: i64 = 1 << 22;

/// Some of the positions along the axis.
pub struct Chunk {
    len: Size,
    /// `None` stands for all positions.
    positions: Option<Tensor>,
}

impl Chunk {
    pub fn whole(len: &Size) -> Self {
        Self { len: len.clone(), positions: None }
    }

    pub fn is_whole(&self) -> bool {
        self.positions.is_none()
    }

    /// The chunk's share of `x`, whose `axis` is the one that is worked through, or broadcasts to it.
    pub fn of(&self, x: &Tensor, axis: usize) -> Result<Tensor> {
        match &self.positions {
            Some(positions) if x.shape()[axis] != Size::ONE => {
                x.broadcast_to(x.shape().with(axis, self.len.clone()))?.take(positions, axis)
            }
            _ => Ok(x.clone()),
        }
    }

    pub fn positions(&self) -> Result<Tensor> {
        self.positions.clone().map_or_else(|| arange(&self.len), Ok)
    }
}

/// An axis of a result, each position of which can be computed apart.
pub struct Chunked<'a> {
    pub axis: usize,
    pub len: &'a Size,
    /// The number of elements that each position adds to the largest intermediate value.
    pub elements_each: Size,
    /// Chunks much shorter than this would be slow.
    pub shortest: i64,
}

/// Calls `work`, and keeps only the operands for the backward pass, which calls `work` again.
pub fn checkpointed(
    operands: &[Tensor],
    work: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let handles: Vec<_> = operands.iter().cloned().map(Handle::new).collect();
    autograd::checkpoint(move || work(&handles.iter().map(Handle::get).collect::<Vec<_>>()))
}

/// The same size, as a new symbol if its formula is long. Formulas built on a long one would pass their limit of length.
fn brief(size: &Size) -> Result<Size> {
    const MOST_SYMBOLS: usize = 4;
    let mut symbols = 0;
    size.for_each_symbol(&mut |_| symbols += 1);
    if symbols > MOST_SYMBOLS { integer(size)?.to_size() } else { Ok(size.clone()) }
}

impl Chunked<'_> {
    /// The number of chunks and their length, or `None` if a single chunk surely suffices.
    fn division(&self) -> Result<Option<(Size, Size)>> {
        if self.len.surely_at_most(&self.shortest.into()) {
            return Ok(None);
        }
        let len = brief(self.len)?;
        let wanted = (&len * brief(&self.elements_each)?).ceil_div(CHUNK_ELEMENTS);
        let count = wanted.minimum(&len.ceil_div(self.shortest)).maximum(&Size::ONE);
        Ok((count != Size::ONE).then(|| (count.clone(), (len - 1).floor_div(&count) + 1)))
    }

    /// Joins what `work` makes of the operands for each chunk. With symbolic sizes that is a loop, so that one program
    /// serves all sizes. The tape keeps only the operands, and the backward pass works through the chunks again.
    pub fn map(
        &self,
        operands: &[Tensor],
        work: impl Fn(&[Tensor], &Chunk) -> Result<Tensor> + Clone + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let Self { axis, len, .. } = *self;
        let Some((count, each)) = self.division()? else {
            return work(operands, &Chunk::whole(len));
        };
        // The chunks have one length, so the last one repeats the last position.
        let positions = arange(&count * &each)?.minimum(len - 1)?.reshape([&count, &each])?;
        // A traced loop needs no checkpoint, since its backward pass computes the steps again anyway.
        let checkpoints = count.constant().is_some() && operands.iter().any(Tensor::requires_grad);
        let step = |_: &[Tensor], positions: &[Tensor]| {
            let chunk = Chunk { len: len.clone(), positions: Some(positions[0].clone()) };
            if !checkpoints {
                return Ok(vec![work(operands, &chunk)?]);
            }
            let work = work.clone();
            checkpointed(operands, move |operands| Ok(vec![work(operands, &chunk)?]))
        };
        let stacked = control::scan(&[positions], Vec::new(), &step)?.remove(0);
        stacked.move_axis(0, axis)?.merge_axes(axis..axis + 2)?.part(axis, Size::ZERO, len)
    }
}
