//! Works through an axis in chunks, where the whole of it would need intermediate values far larger than the result.

use pelton_tensor::{Handle, autograd, control};

use super::prelude::*;

/// The elements of an intermediate value that one chunk aims at.
const CHUNK_ELEMENTS: i64 = 1 << 22;

/// Some of the positions along the axis.
pub struct Chunk {
    len: Size,
    /// None for all of them.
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
    /// The elements of the largest intermediate value, for each position.
    pub elements_each: Size,
    /// Chunks much shorter than this would be slow.
    pub shortest: i64,
}

/// The results of `work`, of which the tape keeps only the operands. The backward pass does the work again.
pub fn checkpointed(
    operands: &[Tensor],
    work: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    let handles: Vec<_> = operands.iter().cloned().map(Handle::new).collect();
    autograd::checkpoint(move || work(&handles.iter().map(Handle::get).collect::<Vec<_>>()))
}

/// As [`control::scan`] with one state. The tape keeps that state for each stretch of steps, and not for each step.
pub fn scan_in_stretches(
    sequences: &[Tensor],
    mut state: Tensor,
    step: impl Fn(&[Tensor], &[Tensor]) -> Result<Vec<Tensor>> + Copy + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    const SHORTEST: i64 = 64;
    let is_on_tape = sequences.iter().chain([&state]).any(Tensor::requires_grad);
    let Some(len) = sequences[0].shape()[0].constant().filter(|&len| is_on_tape && len > SHORTEST) else {
        return control::scan(sequences, vec![state], &step);
    };
    ensure!(
        sequences.iter().all(|sequence| trace::are_equal(&sequence.shape()[..1], &[len.into()])),
        Value,
        "needs sequences of one length, not {sequences:?}"
    );
    let (each, mut collected) = (len.isqrt().max(SHORTEST), Vec::new());
    for start in (0..len).step_by(each as usize) {
        let parts = sequences.iter().map(|sequence| sequence.part(0, start, each.min(len - start)));
        let operands = [Ok(state)].into_iter().chain(parts).collect::<Result<Vec<_>>>()?;
        let mut results =
            checkpointed(&operands, move |operands| control::scan(&operands[1..], operands[..1].to_vec(), &step))?;
        state = results.remove(0);
        collected.resize(results.len(), Vec::new());
        collected.iter_mut().zip(results).for_each(|(parts, part)| parts.push(part));
    }
    [Ok(state)].into_iter().chain(collected.iter().map(|parts| concat(parts, 0))).collect()
}

/// The size, with a symbol of its own if its formula is long. Formulas made from a long one would outgrow their limit.
fn brief(size: &Size) -> Result<Size> {
    const MOST_SYMBOLS: usize = 4;
    let mut symbols = 0;
    size.for_each_symbol(&mut |_| symbols += 1);
    if symbols > MOST_SYMBOLS { integer(size)?.to_size() } else { Ok(size.clone()) }
}

impl Chunked<'_> {
    /// The number of chunks and their length, unless one will surely do.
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
        // A loop of a trace computes its steps again for the backward pass anyway.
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
