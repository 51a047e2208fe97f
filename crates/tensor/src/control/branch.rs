use pelton_ir::{NodeKind, Result, ensure};

use super::{as_flag, is_true, isolated, written};
use crate::autograd::{Edge, Pull, record_between};
use crate::placement::device_of;
use crate::trace::{self, Region};
use crate::{Tensor, mode};

struct Branch {
    region: Region,
    results: Vec<Tensor>,
}

/// The results of the first function if `condition` holds, and else those of the second. Only that one has effects.
pub fn cond(condition: &Tensor, functions: [&dyn Fn() -> Result<Vec<Tensor>>; 2]) -> Result<Vec<Tensor>> {
    let flag = as_flag(condition, "cond")?;
    if !trace::is_active() {
        return functions[usize::from(!is_true(&flag)?)]();
    }
    let traced = |function: &dyn Fn() -> Result<Vec<Tensor>>| -> Result<_> {
        let mut region = Region::new();
        let (results, writes) = region.enter(|| isolated(function))?;
        Ok((Branch { region, results }, writes))
    };
    let ((mut first, first_writes), (mut second, second_writes)) = (traced(functions[0])?, traced(functions[1])?);
    let count = first.results.len();
    ensure!(
        count == second.results.len(),
        Value,
        "cond: the branches give {count} and {} results",
        second.results.len()
    );

    let only_second = second_writes.iter().filter(|(slot, _)| written(&first_writes, slot).is_none());
    let mut slots = Vec::new();
    for (slot, _) in first_writes.iter().chain(only_second) {
        let old = slot.read(u64::MAX);
        let new = [&first_writes, &second_writes].map(|writes| written(writes, slot).unwrap_or(&old));
        // A change off the tape, such as an optimizer's, leaves the tensor's place on it.
        let kept =
            old.edge.clone().filter(|old| new.iter().all(|new| new.edge.as_ref().is_some_and(|new| new.is(old))));
        for (branch, new) in [&mut first, &mut second].into_iter().zip(new) {
            branch.results.push(if kept.is_some() { new.detach() } else { new.clone() });
        }
        slots.push((slot, kept));
    }
    let mut outputs = choose(flag, [first, second])?;
    for ((slot, kept), output) in slots.into_iter().zip(outputs.split_off(count)) {
        slot.write(Tensor { edge: kept.or(output.edge), data: output.data });
    }
    Ok(outputs)
}

/// Adds the node to the graph, and to the tape as one step.
fn choose(flag: Tensor, mut branches: [Branch; 2]) -> Result<Vec<Tensor>> {
    let pairs = || branches[0].results.iter().zip(&branches[1].results);
    for (position, (a, b)) in pairs().map(|(a, b)| (a.ty(), b.ty())).enumerate() {
        ensure!(a.dtype == b.dtype, DType, "cond: result {position} is {a} in one branch, but {b} in the other");
        ensure!(a == b, Value, "cond: result {position} is {a} in one branch, but {b} in the other");
    }
    let is_tracked: Vec<_> = pairs().map(|(a, b)| a.requires_grad() || b.requires_grad()).collect();
    let ([if_true, if_false], captures) =
        Region::join(branches.each_mut().map(|branch| (&mut branch.region, branch.results.as_slice())))?;
    let inputs: Vec<_> = [&flag].into_iter().chain(&captures).collect();
    let mut outputs = trace::push(NodeKind::Cond { if_true, if_false }, &inputs, flag.device())?.into_vec();
    for (output, (a, b)) in outputs.iter_mut().zip(branches[0].results.iter().zip(&branches[1].results)) {
        *output = output.to_device(device_of(|| "cond", &[a, b])?)?;
    }

    let mut entries = Vec::new();
    branches.iter().for_each(|branch| branch.region.tape().find_entries(&branch.results, &mut entries));
    if mode::is_grad_enabled() && !entries.is_empty() {
        let inputs = entries.clone().into_iter().map(Some);
        record_between(inputs, &mut outputs, &is_tracked, move |pull| backward(&flag, &branches, &entries, pull));
    }
    Ok(outputs)
}

/// Another `cond`, in which each branch computes its values again and pulls the gradients through its own tape.
fn backward(flag: &Tensor, branches: &[Branch; 2], entries: &[Edge], pull: &Pull<'_>) -> Result<Vec<Option<Tensor>>> {
    trace::check_active("a traced cond")?;
    let pulled = |Branch { region: forward, results }: &Branch| -> Result<_> {
        let mut region = Region::new();
        let grads = region.enter(|| {
            forward.repeat(&[])?;
            let outputs = results.iter().enumerate().map(|(at, result)| (result, pull.grad(at)));
            let wanted = entries.iter().zip(pull.needs).map(|(entry, needed)| needed.then_some(entry));
            forward.tape().pull(outputs, wanted, mode::is_grad_enabled())
        })?;
        Ok((region, grads))
    };
    let (first, second) = (pulled(&branches[0])?, pulled(&branches[1])?);
    let types: Vec<_> =
        first.1.iter().zip(&second.1).map(|(a, b)| Some(a.as_ref().or(b.as_ref())?.ty().clone())).collect();
    let completed = |(mut region, grads): (Region, Vec<Option<Tensor>>)| -> Result<_> {
        let given = grads.into_iter().zip(&types).filter_map(|(grad, ty)| Some((grad, ty.clone()?)));
        let results =
            region.enter(|| given.map(|(grad, ty)| grad.map_or_else(|| Tensor::full(ty, 0), Ok)).collect())?;
        Ok(Branch { region, results })
    };
    let mut grads = choose(flag.clone(), [completed(first)?, completed(second)?])?.into_iter();
    Ok(types.iter().map(|ty| ty.as_ref().and_then(|_| grads.next())).collect())
}
