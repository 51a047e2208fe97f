//! The tapes of shards as one step. Its backward pass runs them side by side again, since their collectives need that.

use std::sync::Arc;

use pelton_ir::Result;

use super::{Edge, Pull, TapePart, record_between};
use crate::{Tensor, mode};

type Work<'a> = &'a (dyn Fn(usize) -> Result<Recorded> + Sync);

/// Calls a function with the number of each shard, all at once.
pub type Runner = Arc<dyn Fn(Work<'_>) -> Result<Vec<Recorded>> + Send + Sync>;

/// A shard's results, and its part of the tape.
pub struct Recorded {
    results: Vec<Option<Tensor>>,
    part: TapePart,
}

impl Recorded {
    pub fn of(work: impl FnOnce() -> Result<Vec<Option<Tensor>>>) -> Result<Self> {
        let (results, part) = TapePart::of(work);
        Ok(Self { results: results?, part })
    }

    fn tensors(&self) -> Vec<Tensor> {
        self.results.iter().flatten().cloned().collect()
    }
}

/// The shards' results, on the caller's tape.
pub fn join(shards: Vec<Recorded>, runner: Runner) -> Vec<Vec<Option<Tensor>>> {
    let (mut entries, mut outputs) = (Vec::new(), Vec::new());
    for shard in &shards {
        shard.part.find_entries(&shard.tensors(), &mut entries);
        outputs.extend(shard.tensors());
    }
    let mut joined: Vec<_> = shards.iter().map(|shard| shard.results.clone()).collect();
    if !entries.is_empty() && mode::is_grad_enabled() {
        let (inputs, is_tracked): (Vec<_>, Vec<_>) =
            (entries.iter().cloned().map(Some).collect(), outputs.iter().map(Tensor::requires_grad).collect());
        record_between(inputs, &mut outputs, &is_tracked, move |pull| backward(&shards, &entries, &runner, pull));
    }
    joined.iter_mut().flatten().flatten().zip(outputs).for_each(|(result, output)| *result = output);
    joined
}

fn backward(shards: &[Recorded], entries: &[Edge], runner: &Runner, pull: &Pull<'_>) -> Result<Vec<Option<Tensor>>> {
    let (grads, needs) = (pull.grads, pull.needs);
    let pulled = runner(&|at| {
        Recorded::of(|| {
            let (first, outputs) =
                (shards[..at].iter().map(|shard| shard.tensors().len()).sum::<usize>(), shards[at].tensors());
            // A result that nothing has used may still have collectives behind it, which the other shards wait for.
            let seed = |(position, output): (usize, &Tensor)| match grads.get(first + position).cloned().flatten() {
                None if output.requires_grad() && is_used_elsewhere(shards, grads, position) => {
                    output.full_beside(output.ty().clone(), 0).map(Some)
                }
                grad => Ok(grad),
            };
            let seeds = outputs.iter().enumerate().map(seed).collect::<Result<Vec<_>>>()?;
            let wanted = entries.iter().zip(needs).map(|(entry, needed)| needed.then_some(entry));
            shards[at].part.pull(outputs.iter().zip(seeds.iter().map(Option::as_ref)), wanted, mode::is_grad_enabled())
        })
    })?;
    let pulled = join(pulled, runner.clone());
    let total = |entry: usize| {
        let mut terms = pulled.iter().filter_map(|grads| grads[entry].as_ref());
        terms.next().map(|first| terms.try_fold(first.clone(), |sum, term| sum.add(term))).transpose()
    };
    (0..entries.len()).map(total).collect()
}

/// Whether any shard's result at this position has a gradient.
fn is_used_elsewhere(shards: &[Recorded], grads: &[Option<Tensor>], position: usize) -> bool {
    let mut first = 0;
    shards.iter().map(|shard| shard.results.iter().flatten().count()).any(|count| {
        first += count;
        position < count && grads.get(first - count + position).is_some_and(Option::is_some)
    })
}
