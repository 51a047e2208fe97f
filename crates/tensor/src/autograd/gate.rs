//! Combining the gradients of some weights while the backward pass is still running.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use pelton_ir::Result;

use super::node::{Edge, Node, Role};
use crate::Tensor;

pub trait Combiner: Send + Sync {
    /// For one backward pass, which is told for each weight whether it may give that a gradient.
    fn begin(&self, reached: &[bool]) -> Result<Box<dyn Combination>>;
}

pub trait Combination {
    /// Called once for each weight, as soon as its gradient is complete.
    fn arrive(&mut self, weight: usize, grad: Option<Tensor>) -> Result<()>;

    /// What the weights get instead.
    fn finish(self: Box<Self>) -> Result<Vec<Option<Tensor>>>;
}

pub(super) struct Gate {
    pub weights: Vec<Option<Edge>>,
    pub combiner: Arc<dyn Combiner>,
}

type Armed = (Weak<dyn Combiner>, Vec<Option<Edge>>);

thread_local!(static ARMED: RefCell<Vec<Armed>> = const { RefCell::new(Vec::new()) });

/// The gates that this thread has made and no pass has used.
pub(super) fn armed() -> Vec<Gate> {
    let gate = |(combiner, weights): &Armed| Some(Gate { combiner: combiner.upgrade()?, weights: weights.clone() });
    ARMED.with_borrow(|armed| armed.iter().filter_map(gate).collect())
}

/// This thread's next pass goes through `combiner` only if it meets the gate.
pub fn disarm(combiner: &Arc<dyn Combiner>) {
    let is_spent = |(known, _): &mut Armed| known.strong_count() == 0 || known.ptr_eq(&Arc::downgrade(combiner));
    drop(ARMED.with_borrow_mut(|armed| armed.extract_if(.., is_spent).collect::<Vec<_>>()));
}

/// A backward pass that goes through `outputs` will send the gradients of `weights` through `combiner`. So will this
/// thread's next one that reaches the weights by another way, as that of a gradient penalty does.
pub fn combine_behind(outputs: &mut [Tensor], weights: &[Tensor], combiner: Arc<dyn Combiner>) {
    let gate = Gate { weights: weights.iter().map(|weight| weight.edge.clone()).collect(), combiner };
    disarm(&gate.combiner);
    ARMED.with_borrow_mut(|armed| armed.push((Arc::downgrade(&gate.combiner), gate.weights.clone())));
    let node = Node::new(outputs.iter().map(|output| output.edge.clone()).collect(), Role::Gate(gate));
    for (output, tensor) in outputs.iter_mut().enumerate().filter(|(_, tensor)| tensor.requires_grad()) {
        tensor.edge = Some(Edge { node: node.clone(), output });
    }
}

/// A gate that a pass has gone through.
pub(super) struct Passed {
    pub combiner: Arc<dyn Combiner>,
    pub weights: Vec<Option<Edge>>,
    /// The weights that have not arrived, each with the order of the oldest node that reads it. The next is the last.
    pub awaited: Vec<(u64, usize)>,
    pub combination: Option<Box<dyn Combination>>,
}

impl Passed {
    /// `ahead` has the nodes that the pass has yet to run, and `is_wanted` tells the edges that it would follow. A
    /// gate that the pass has not met concerns it only if it reaches a weight.
    pub fn new(gate: &Gate, ahead: Vec<&Node>, has_met: bool, is_wanted: impl Fn(&Edge) -> bool) -> Result<Self> {
        let mut oldest_reader: HashMap<u64, u64> = ahead.iter().map(|node| (node.order, u64::MAX)).collect();
        let mut unseen = ahead;
        while let Some(node) = unseen.pop() {
            for edge in node.inputs.iter().flatten().filter(|edge| is_wanted(edge)) {
                let oldest = oldest_reader.entry(edge.node.order).or_insert_with(|| {
                    unseen.push(&edge.node);
                    u64::MAX
                });
                *oldest = node.order.min(*oldest);
            }
        }
        let due: Vec<_> =
            gate.weights.iter().map(|edge| oldest_reader.get(&edge.as_ref()?.node.order).copied()).collect();
        let mut awaited: Vec<_> = due.iter().enumerate().map(|(at, due)| (due.unwrap_or(u64::MAX), at)).collect();
        awaited.sort_unstable();
        // A pass that asks only for other gradients is no business of the combiner.
        let reached: Vec<_> = due.iter().map(Option::is_some).collect();
        let is_concerned =
            if has_met { gate.weights.iter().flatten().any(&is_wanted) } else { reached.contains(&true) };
        if is_concerned {
            disarm(&gate.combiner);
        }
        let combination = is_concerned.then(|| gate.combiner.begin(&reached)).transpose()?;
        Ok(Self { combiner: gate.combiner.clone(), weights: gate.weights.clone(), awaited, combination })
    }
}
