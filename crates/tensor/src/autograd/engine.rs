//! The backward pass. It keeps no state between calls, so an error anywhere in it leaves nothing behind.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pelton_ir::{BinaryOp, Op, Result, Size, ensure, error};
use pelton_runtime::site;
use pelton_runtime::sync::{lock, poll};
use smallvec::{SmallVec, smallvec};

use super::TapePart;
use super::gate::{self, Gate, Passed};
use super::node::{Cotangent, Cotangents, Edge, Listener, Node, Pull, Role};
use super::pending::{Grads, Pending};
use crate::mode::Mode;
use crate::{Handle, Tensor, side_thread, trace};

/// A pass of short operations never waits, so it must look for Ctrl-C itself.
const NODES_BETWEEN_POLLS: u64 = 61;

#[derive(Debug, Clone, Copy, Default)]
pub struct Options {
    /// Keeps what the tape has saved, so that it can be walked again.
    pub retain_graph: bool,
    /// Records the pass itself, so that its results can be differentiated.
    pub create_graph: bool,
}

/// An output, and its gradient unless it has one element.
pub type Root = (Tensor, Option<Tensor>);

/// Adds the gradient of `roots` to the `grad` of every leaf that they depend on.
pub fn backward(roots: &[Root], options: Options) -> Result<()> {
    ensure!(
        !side_thread::is_isolated(),
        Unsupported,
        "backward: DataParallel's module cannot call it; return the loss instead"
    );
    if trace::is_active() {
        check_inside_trace(!reaches(roots.iter().map(|(output, _)| output), |node| {
            matches!(node.role, Role::Boundary)
        }))?;
    } else {
        pelton_device::begin_backward()?;
    }
    Pass { options, useful: None, targets: &Targets::new(), part: None, pending: Pending::default(), gates: Vec::new() }
        .run(roots, |_, _| {})
}

/// The gradient of `roots` by each of `inputs`, or none where they do not depend on it. No `grad` changes.
pub fn gradients(roots: &[Root], inputs: &[Tensor], options: Options) -> Result<Vec<Option<Tensor>>> {
    let edges = inputs.iter().map(|input| input.tracked_edge("grad")).collect::<Result<Vec<_>>>()?;
    if trace::is_active() && edges.iter().any(|edge| matches!(edge.node.role, Role::Leaf | Role::Boundary)) {
        let asked: HashSet<_> = edges.iter().map(|edge| edge.node.order).collect();
        let is_unasked = |node: &Node| matches!(node.role, Role::Boundary) && !asked.contains(&node.order);
        check_inside_trace(!reaches(roots.iter().map(|(output, _)| output), is_unasked))?;
    }
    gradients_at(roots, &edges, options, None)
}

/// With a `part`, the pass ends where that does, and the hooks there are left to whoever goes on.
pub(super) fn gradients_at(
    roots: &[Root],
    edges: &[&Edge],
    options: Options,
    part: Option<&TapePart>,
) -> Result<Vec<Option<Tensor>>> {
    let mut targets = Targets::new();
    for (position, edge) in edges.iter().enumerate() {
        targets.entry(edge.node.order).or_default().push((edge.output, position));
    }
    let oldest = targets.keys().copied().min().unwrap_or(u64::MAX);
    let mut between = Vec::new();
    walk(roots.iter().map(|(output, _)| output), |node| {
        between.extend((node.order >= oldest).then_some(node));
        node.order > oldest && part.is_none_or(|part| part.contains(node))
    });
    between.sort_unstable_by_key(|node| node.order);
    let mut useful = HashSet::new();
    for node in between {
        let leads_on = node.inputs.iter().flatten().any(|edge| useful.contains(&edge.node.order));
        useful.extend((leads_on || targets.contains_key(&node.order)).then_some(node.order));
    }
    let mut found = vec![None; edges.len()];
    Pass { options, useful: Some(useful), targets: &targets, part, pending: Pending::default(), gates: Vec::new() }
        .run(roots, |node, grads| {
            for &(output, position) in targets.get(&node.order).into_iter().flatten() {
                found[position] = grads.get(output).cloned().flatten();
            }
        })?;
    Ok(found)
}

/// Whether somebody may differentiate `outputs` by anything but `variables`: a leaf, or an outer call's variable.
pub fn depends_on_more(outputs: &[Tensor], variables: &[Tensor]) -> bool {
    let own: HashSet<_> = variables.iter().flat_map(|variable| &variable.edge).map(|edge| edge.node.order).collect();
    reaches(outputs.iter(), |node| match &node.role {
        Role::Leaf | Role::Boundary => true,
        Role::Variable { is_released } => !is_released.load(Relaxed) && !own.contains(&node.order),
        Role::Either { .. } | Role::Gate(_) | Role::Rule(_) => false,
    })
}

/// Whether a backward pass has freed some of the tape behind this tensor.
pub(crate) fn is_spent(output: &Tensor) -> bool {
    reaches([output].into_iter(), |node| matches!(&node.role, Role::Rule(rule) if lock(rule).is_none()))
}

/// For each tensor, whether another of them is computed from it on the tape.
pub(crate) fn lead_to_others(outputs: &[&Tensor]) -> Vec<bool> {
    let key = |edge: &Edge| (edge.node.order, edge.output);
    let mut uses: HashMap<_, usize> = HashMap::new();
    outputs.iter().flat_map(|output| &output.edge).for_each(|edge| *uses.entry(key(edge)).or_default() += 1);
    let oldest = uses.keys().map(|(order, _)| *order).min().unwrap_or(u64::MAX);
    walk(outputs.iter().copied(), |node| {
        node.inputs.iter().flatten().for_each(|edge| _ = uses.entry(key(edge)).and_modify(|count| *count += 1));
        node.order > oldest
    });
    outputs.iter().map(|output| output.edge.as_ref().is_some_and(|edge| uses[&key(edge)] > 1)).collect()
}

fn check_inside_trace(is_inside: bool) -> Result<()> {
    ensure!(
        is_inside,
        Runtime,
        "a gradient inside a compiled function cannot flow into operations recorded before its call; detach() that \
         argument, move those operations inside, or call backward() outside"
    );
    Ok(())
}

fn reaches<'a>(outputs: impl Iterator<Item = &'a Tensor>, is_sought: impl Fn(&Node) -> bool) -> bool {
    let mut found = false;
    walk(outputs, |node| {
        found |= is_sought(node);
        !found
    });
    found
}

/// Visits each node behind `outputs` once, going on behind it if `visit` says so.
fn walk<'a>(outputs: impl Iterator<Item = &'a Tensor>, mut visit: impl FnMut(&'a Node) -> bool) {
    let mut edges: Vec<&Edge> = outputs.flat_map(|output| &output.edge).collect();
    let mut seen = HashSet::new();
    while let Some(Edge { node, .. }) = edges.pop() {
        if seen.insert(node.order) && visit(node) {
            edges.extend(node.inputs.iter().flatten());
        }
    }
}

/// By a node's order: each of its results that is asked for, and where in the answer that goes.
type Targets = HashMap<u64, Vec<(usize, usize)>>;

struct Pass<'a> {
    options: Options,
    /// The nodes on a way to what is asked for; none if that is every leaf.
    useful: Option<HashSet<u64>>,
    targets: &'a Targets,
    part: Option<&'a TapePart>,
    pending: Pending,
    gates: Vec<Passed>,
}

impl Pass<'_> {
    fn run(mut self, roots: &[Root], mut arrived: impl FnMut(&Node, &[Option<Tensor>])) -> Result<()> {
        let _mode = Mode { grad: self.options.create_graph, autocast: None }.enter();
        for (output, seed) in roots {
            let edge = output.tracked_edge("backward")?;
            self.contribute(edge, Cotangent::Dense(seeded(output, seed.as_ref())?))?;
        }
        if self.useful.is_none() {
            gate::armed().iter().try_for_each(|gate| self.pass_gate(gate, false))?;
        }
        while let Some((node, mut grads)) = self.next()? {
            if node.order.is_multiple_of(NODES_BETWEEN_POLLS) {
                poll()?;
            }
            let _site = node.site.as_ref().map(|site| site::enter(format!("{site} (backward)").into()));
            if self.part.is_some_and(|part| !part.contains(&node)) {
                arrived(&node, &grads);
                continue;
            }
            let needs: SmallVec<[bool; 8]> =
                node.inputs.iter().map(|edge| edge.as_ref().is_some_and(|edge| self.is_useful(edge))).collect();
            let listeners = node.listeners();
            if !listeners.is_empty() {
                if self.looks_inside(&node, &listeners) {
                    arrived(&node, &self.pull_inside(&node, &grads, &needs, listeners)?);
                    continue;
                }
                self.notify(listeners, &mut grads)?;
            }
            arrived(&node, &grads);
            if needs.contains(&true) {
                let cotangents = self.pull(&Pull { grads: &grads, needs: &needs, node: &node, totals: None })?;
                drop(grads);
                self.pass_on(&node, cotangents)?;
            }
            if let Role::Gate(gate) = &node.role {
                self.pass_gate(gate, true)?;
            }
        }
        Ok(())
    }

    fn pass_gate(&mut self, gate: &Gate, has_met: bool) -> Result<()> {
        if !self.gates.iter().any(|passed| Arc::ptr_eq(&passed.combiner, &gate.combiner)) {
            let ahead = self.pending.nodes().collect();
            let passed = Passed::new(gate, ahead, has_met, |edge| self.is_useful(edge))?;
            self.gates.extend((has_met || passed.combination.is_some()).then_some(passed));
        }
        Ok(())
    }

    /// First hands to their combiners the gradients to which no remaining node can add.
    fn next(&mut self) -> Result<Option<(Arc<Node>, Grads)>> {
        for at in 0..self.gates.len() {
            let Passed { weights, awaited, combination, .. } = &mut self.gates[at];
            let Some(open) = combination else { continue };
            while let Some((_, weight)) = awaited.pop_if(|(due, _)| Some(*due) > self.pending.newest_order()) {
                let found = weights[weight].as_ref().and_then(|edge| self.pending.remove(edge.node.order));
                open.arrive(weight, found.and_then(|(_, mut grads)| grads.pop()?))?;
            }
            if let Some(complete) = combination.take_if(|_| awaited.is_empty()) {
                for (edge, grad) in std::mem::take(weights).into_iter().zip(complete.finish()?) {
                    edge.zip(grad).map_or(Ok(()), |(edge, grad)| self.contribute(&edge, Cotangent::Dense(grad)))?;
                }
            }
        }
        Ok(self.pending.pop())
    }

    fn is_useful(&self, edge: &Edge) -> bool {
        self.useful.as_ref().is_none_or(|useful| useful.contains(&edge.node.order))
    }

    /// Whether somebody wants the gradient of a result that the node computes its other results from.
    fn looks_inside(&self, node: &Node, listeners: &[(usize, Listener)]) -> bool {
        let is_wanted = |output: usize| {
            listeners.iter().any(|(at, listener)| *at == output && listener.wants_gradient())
                || self.targets.get(&node.order).is_some_and(|targets| targets.iter().any(|(at, _)| *at == output))
        };
        listeners.iter().any(|(output, listener)| matches!(listener, Listener::Interior) && is_wanted(*output))
    }

    /// Takes such a node's step, in which its rule runs the hooks. Gives the whole gradient of each result.
    #[cold]
    fn pull_inside(
        &mut self,
        node: &Arc<Node>,
        grads: &Grads,
        needs: &[bool],
        mut listeners: Vec<(usize, Listener)>,
    ) -> Result<Grads> {
        let totals = RefCell::default();
        let cotangents = self.pull(&Pull { grads, needs, node, totals: Some(&totals) })?;
        let mut totals = totals.into_inner().into();
        listeners.retain(|(_, listener)| !matches!(listener, Listener::Hook(_)));
        self.notify(listeners, &mut totals)?;
        self.pass_on(node, cotangents).map(|()| totals)
    }

    #[inline]
    fn pass_on(&mut self, node: &Node, cotangents: Cotangents) -> Result<()> {
        for (edge, cotangent) in node.inputs.iter().zip(cotangents) {
            if let (Some(edge), Some(cotangent)) = (edge, cotangent) {
                self.contribute(edge, cotangent)?;
            }
        }
        Ok(())
    }

    /// Whether a gradient of these nodes is watched, is computed anyway, or may be asked for by a later pass.
    fn has_business_in(&self, nodes: &[Arc<Node>]) -> bool {
        let is_involved = |node: &Arc<Node>| {
            node.has_listeners() || self.targets.contains_key(&node.order) || self.pending.contains(node.order)
        };
        self.options.create_graph || nodes.iter().any(is_involved)
    }

    fn pull(&self, pull: &Pull<'_>) -> Result<Cotangents> {
        let passed_on = || pull.grads[0].clone().map(Cotangent::Dense);
        let rule = match &pull.node.role {
            Role::Rule(rule) => rule,
            Role::Gate(_) => return Ok(pull.grads.iter().map(|grad| grad.clone().map(Cotangent::Dense)).collect()),
            Role::Either { interior } if self.has_business_in(interior) => return Ok(smallvec![None, passed_on()]),
            _ => return Ok(smallvec![passed_on()]),
        };
        let rule = {
            let mut kept = lock(rule);
            let is_last_use = !self.options.retain_graph && pull.needs.contains(&true);
            kept.take_if(|rule| is_last_use && rule.keeps_memory()).or_else(|| kept.clone())
        };
        let freed =
            || error!(Runtime, "backward: an earlier pass has freed this graph; give that one retain_graph=True");
        rule.ok_or_else(freed)?.pull(pull)
    }

    fn contribute(&mut self, edge: &Edge, cotangent: Cotangent) -> Result<()> {
        if !self.is_useful(edge) {
            return Ok(());
        }
        let grads = self.pending.grads_of(&edge.node);
        if grads.len() <= edge.output {
            grads.resize(edge.output + 1, None);
        }
        grads[edge.output] = Some(match (grads[edge.output].take(), cotangent) {
            (None, Cotangent::Dense(grad)) => grad,
            (Some(sum), Cotangent::Dense(grad)) => sum.absorb(&Op::Binary(BinaryOp::Add), &[&grad])?,
            (sum, Cotangent::Sparse(sparse)) => {
                let (ty, op, operands) = *sparse;
                sum.map_or_else(|| operands[0].full_beside(ty, 0), Ok)?
                    .absorb(&op, &operands.iter().collect::<SmallVec<[_; 2]>>())?
            }
        });
        Ok(())
    }

    /// Runs the hooks, and then leaves what they made with the handles that collect it.
    fn notify(&self, mut listeners: Vec<(usize, Listener)>, grads: &mut Grads) -> Result<()> {
        listeners.sort_by_key(|(_, listener)| matches!(listener, Listener::Grad(_)));
        for (output, listener) in listeners {
            let Some(Some(grad)) = grads.get_mut(output) else { continue };
            match listener {
                Listener::Hook(hook) => {
                    if let Some(replacement) = hook(grad)? {
                        *grad = replacement.as_gradient_of(grad.ty(), "the gradient that a hook returned")?;
                    }
                }
                Listener::Holds(_) | Listener::Interior => {}
                Listener::Grad(slot) => {
                    if let Some(slot) = slot.upgrade().filter(|_| self.useful.is_none()) {
                        super::journal::note(&slot);
                        Handle::accumulate_grad(slot, grad.clone())?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// The seed waits for the output, so that a failed forward pass poisons every gradient and no weight is updated.
fn seeded(output: &Tensor, seed: Option<&Tensor>) -> Result<Tensor> {
    let seed = match seed {
        Some(seed) => seed.as_gradient_of(output.ty(), "backward: the gradient")?.settled_on(output.device())?,
        None => {
            let shape = output.shape();
            ensure!(
                shape.element_count() == Size::ONE,
                Value,
                "backward: an output of shape {shape} needs a gradient to start from; pass one, or sum the output"
            );
            output.full_beside(output.ty().clone(), 1)?
        }
    };
    seed.after(&[&output.detach()])
}
