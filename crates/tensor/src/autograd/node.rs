//! The tape: nodes that point to the nodes that made their inputs.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use pelton_device::DeviceHandle;
use pelton_ir::{Op, Result, Shape, Site, TensorType, ensure, error};
use pelton_runtime::sync::lock;
use smallvec::SmallVec;

use super::Held;
use super::gate::Gate;
use crate::slot::Slot;
use crate::{Tensor, trace};

/// One result of one node.
#[derive(Clone)]
pub(crate) struct Edge {
    pub node: Arc<Node>,
    pub output: usize,
}

pub(super) type Edges = SmallVec<[Option<Edge>; 3]>;

pub(crate) struct Node {
    /// This number is larger than that of every node that this one depends on.
    pub(super) order: u64,
    pub(super) inputs: Edges,
    pub(super) role: Role,
    /// The user's line that made the node. It is looked up only for a trace, the profiler or an observer.
    pub(super) site: Option<Site>,
    listeners: Mutex<Vec<(usize, Listener)>>,
}

pub(super) enum Role {
    /// What `backward` leaves a gradient with.
    Leaf,
    /// An identity, which marks what one call of `grad` differentiates by. Afterwards it is released.
    Variable { is_released: AtomicBool },
    /// Where a trace ends, and a tape that it cannot see goes on.
    Boundary,
    /// An identity with two ways back, which [`Edge::either`] explains. The second leads through `interior`.
    Either { interior: Vec<Arc<Node>> },
    /// An identity on each of its inputs, behind which some weights' gradients are combined.
    Gate(Gate),
    /// Empty once a backward pass has freed what it kept.
    Rule(Mutex<Option<Arc<dyn Rule>>>),
}

pub(super) trait Rule: Send + Sync {
    fn pull(&self, pull: &Pull<'_>) -> Result<Cotangents>;

    /// Whether the rule holds tensors. A backward pass does not free one that holds none.
    fn keeps_memory(&self) -> bool {
        true
    }
}

/// One for each input of a node.
pub(super) type Cotangents = SmallVec<[Option<Cotangent>; 3]>;

pub(super) enum Cotangent {
    Dense(Tensor),
    /// Zeros of `ty`, to which `op` adds `operands`. Slicing a tensor many times then costs no more than its size.
    Sparse(Box<(TensorType, Op, SmallVec<[Tensor; 2]>)>),
}

/// What a node is asked in a backward pass.
pub struct Pull<'a> {
    /// For each result; those that nothing used have none.
    pub grads: &'a [Option<Tensor>],
    /// For each input, whether its gradient is wanted.
    pub needs: &'a [bool],
    pub(super) node: &'a Arc<Node>,
    /// Given if somebody wants the gradient of an interior result. The rule then runs the results' hooks, and leaves
    /// each result's whole gradient here.
    pub(super) totals: Option<&'a RefCell<Vec<Option<Tensor>>>>,
}

impl Pull<'_> {
    pub(crate) fn looks_inside(&self) -> bool {
        self.totals.is_some()
    }

    pub fn grad(&self, output: usize) -> Option<&Tensor> {
        self.grads.get(output)?.as_ref()
    }

    /// Puts a kept result back on the tape. A node cannot keep it there, or it would own itself.
    pub fn result(&self, output: usize, value: &Tensor) -> Tensor {
        Tensor { edge: Some(Edge { node: self.node.clone(), output }), data: value.data.clone() }
    }
}

pub(crate) type HookFunction = dyn Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync;

#[derive(Clone)]
pub(super) enum Listener {
    Hook(Arc<HookFunction>),
    Grad(Weak<Slot>),
    /// Only notes an object of the host's that the node keeps alive.
    Holds(Held),
    /// Only notes that the node computes another of its results from this one.
    Interior,
}

impl Listener {
    pub fn wants_gradient(&self) -> bool {
        matches!(self, Self::Hook(_) | Self::Grad(_))
    }

    fn delivers_to(&self, slot: &Arc<Slot>) -> bool {
        matches!(self, Self::Grad(to) if to.as_ptr() == Arc::as_ptr(slot))
    }
}

static NEXT_ORDER: AtomicU64 = AtomicU64::new(0);

impl Node {
    pub(super) fn new(inputs: Edges, role: Role) -> Arc<Self> {
        let site = trace::wants_sites().then(pelton_runtime::site::current).flatten();
        Arc::new(Self { order: NEXT_ORDER.fetch_add(1, Relaxed), inputs, role, site, listeners: Mutex::default() })
    }

    pub(super) fn next_order() -> u64 {
        NEXT_ORDER.load(Relaxed)
    }

    pub(super) fn with_rule(inputs: &[&Tensor], rule: Arc<dyn Rule>) -> Arc<Self> {
        Self::new(inputs.iter().map(|input| input.edge.clone()).collect(), Role::Rule(Mutex::new(Some(rule))))
    }

    pub(super) fn has_listeners(&self) -> bool {
        lock(&self.listeners).iter().any(|(_, listener)| listener.wants_gradient())
    }

    pub(super) fn listen(&self, output: usize, listener: Listener) {
        let mut listeners = lock(&self.listeners);
        listeners.retain(|(_, known)| !matches!(known, Listener::Holds(object) if object.strong_count() == 0));
        listeners.push((output, listener));
    }

    /// None while anything else shares a hook, and with it what that holds.
    pub(super) fn held(&self) -> Vec<Held> {
        let Ok(listeners) = self.listeners.try_lock() else { return Vec::new() };
        let mut held = Vec::new();
        for (_, listener) in listeners.iter() {
            match listener {
                Listener::Hook(function) if Arc::strong_count(function) > 1 => return Vec::new(),
                Listener::Holds(object) if object.strong_count() == 1 => held.push(object.clone()),
                _ => {}
            }
        }
        held
    }

    pub(super) fn all_edges(&self) -> impl Iterator<Item = &Edge> {
        let weights = if let Role::Gate(gate) = &self.role { &gate.weights[..] } else { &[] };
        self.inputs.iter().chain(weights).flatten()
    }

    /// Gives a copy of the list, since a running hook may add or remove hooks.
    pub(super) fn listeners(&self) -> Vec<(usize, Listener)> {
        lock(&self.listeners).clone()
    }
}

/// A tape can be a million nodes long, so deep drops are put off until the stack has unwound.
impl Drop for Node {
    fn drop(&mut self) {
        const DEEPEST: usize = 32;
        thread_local! {
            static DEPTH: Cell<usize> = const { Cell::new(0) };
            static PUT_OFF: RefCell<Vec<(Edges, Role)>> = const { RefCell::new(Vec::new()) };
        }

        let parts = (std::mem::take(&mut self.inputs), std::mem::replace(&mut self.role, Role::Leaf));
        let depth = DEPTH.replace(DEPTH.get() + 1);
        if depth >= DEEPEST {
            // A thread that is ending has no list any more, and must not recurse either.
            let mut parts = Some(parts);
            let _ = PUT_OFF.try_with(|list| list.borrow_mut().extend(parts.take()));
            std::mem::forget(parts);
        } else {
            drop(parts);
            while depth == 0
                && let Ok(Some(parts)) = PUT_OFF.try_with(|list| list.borrow_mut().pop())
            {
                drop(parts);
            }
        }
        DEPTH.set(depth);
    }
}

impl Edge {
    pub fn leaf(slot: &Arc<Slot>) -> Self {
        let edge = Self { node: Node::new(Edges::new(), Role::Leaf), output: 0 };
        edge.deliver_to(slot);
        edge
    }

    pub fn boundary() -> Self {
        Self { node: Node::new(Edges::new(), Role::Boundary), output: 0 }
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.node, &other.node) && self.output == other.output
    }

    pub fn hooks(&self) -> Vec<Arc<HookFunction>> {
        let hook = |(_, listener): &(usize, Listener)| match listener {
            Listener::Hook(function) => Some(function.clone()),
            _ => None,
        };
        lock(&self.node.listeners).iter().filter_map(hook).collect()
    }

    pub fn add_hook(&self, function: Arc<HookFunction>) -> Hook {
        let hook = Hook { node: Arc::downgrade(&self.node), function: Arc::downgrade(&function) };
        self.node.listen(self.output, Listener::Hook(function));
        hook
    }

    pub fn is_leaf(&self) -> bool {
        matches!(self.node.role, Role::Leaf)
    }

    /// Makes `backward` add this result's gradient to the slot's.
    pub fn deliver_to(&self, slot: &Arc<Slot>) {
        let mut listeners = lock(&self.node.listeners);
        if !listeners.iter().any(|(_, known)| known.delivers_to(slot)) {
            listeners.push((self.output, Listener::Grad(Arc::downgrade(slot))));
        }
    }

    /// Undoes [`Self::deliver_to`], and tells whether the gradient was being delivered to the slot.
    pub fn stop_delivering_to(&self, slot: &Arc<Slot>) -> bool {
        let mut listeners = lock(&self.node.listeners);
        listeners.iter().position(|(_, known)| known.delivers_to(slot)).map(|at| listeners.remove(at)).is_some()
    }
}

/// A registered hook. Dropping this leaves it in place.
pub struct Hook {
    node: Weak<Node>,
    function: Weak<HookFunction>,
}

impl Hook {
    pub(crate) fn calls(&self, function: &Arc<HookFunction>) -> bool {
        std::ptr::addr_eq(self.function.as_ptr(), Arc::as_ptr(function))
    }

    pub fn remove(&self) {
        // Holding the function here keeps its drop, which can run a host's code, out of the lock.
        if let (Some(node), Some(function)) = (self.node.upgrade(), self.function.upgrade()) {
            lock(&node.listeners).retain(|(_, known)| !matches!(known, Listener::Hook(f) if Arc::ptr_eq(f, &function)));
        }
    }
}

impl Tensor {
    /// `function` sees each gradient of this tensor, and may replace it.
    pub fn add_hook(&self, function: impl Fn(&Self) -> Result<Option<Self>> + Send + Sync + 'static) -> Result<Hook> {
        Ok(self.tracked_edge("register_hook")?.add_hook(Arc::new(function)))
    }

    /// Notes that the step which made it computes another of its results from it. That step must then use
    /// [`recompute`](super::recompute) where [`Pull::looks_inside`].
    pub(crate) fn mark_interior(&self) {
        self.edge.iter().for_each(|edge| edge.node.listen(edge.output, Listener::Interior));
    }

    /// The same value as something to differentiate by. Gradients still pass through it to where it came from.
    pub fn variable(&self) -> Result<Self> {
        ensure!(self.dtype().is_float(), DType, "only floats have gradients, not {}", self.dtype());
        let role = Role::Variable { is_released: AtomicBool::new(false) };
        let node = Node::new([self.edge.clone()].into_iter().collect(), role);
        Ok(Self { data: self.data.clone(), edge: Some(Edge { node, output: 0 }) })
    }

    /// An operation that had nothing to do may return its operand. This gives such a result a place of its own on the
    /// tape, so that hooks and gradients can tell the two apart.
    #[inline]
    pub fn distinct(self) -> Result<Self> {
        match &self.edge {
            Some(edge) if Arc::strong_count(&edge.node) > 1 => match crate::mode::is_grad_enabled() {
                true => self.variable().inspect(Self::release_variable),
                false => Ok(self.detach()),
            },
            _ => Ok(self),
        }
    }

    /// Tells [`depends_on_more`](super::depends_on_more) that nobody will differentiate by this variable again.
    pub fn release_variable(&self) {
        if let Some(Role::Variable { is_released }) = self.edge.as_ref().map(|edge| &edge.node.role) {
            is_released.store(true, Relaxed);
        }
    }

    pub(crate) fn tracked_edge(&self, purpose: &str) -> Result<&Edge> {
        self.edge.as_ref().ok_or_else(|| {
            error!(Runtime, "{purpose}: this {} does not require a gradient; was it made under no_grad()?", self.ty())
        })
    }

    /// A gradient from outside, checked and converted for a value of type `ty`.
    pub(super) fn as_gradient_of(&self, ty: &TensorType, source: &str) -> Result<Self> {
        let (given, expected): (&Shape, _) = (self.shape(), &ty.shape);
        ensure!(given.may_equal(expected), Value, "{source} has shape {given}, but its tensor has shape {expected}");
        self.astype(ty.dtype)?.unshared()
    }
}

/// A rule whose function gives gradients that already have their inputs' types.
struct Trusted<F>(F);

impl<F: Fn(&Pull<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync> Rule for Trusted<F> {
    fn pull(&self, pull: &Pull<'_>) -> Result<Cotangents> {
        Ok((self.0)(pull)?.into_iter().map(|grad| grad.map(Cotangent::Dense)).collect())
    }
}

/// Puts the chosen `outputs` on the tape as one step from `inputs`, for each of which `backward` gives a fit gradient.
pub(crate) fn record_between(
    inputs: impl IntoIterator<Item = Option<Edge>>,
    outputs: &mut [Tensor],
    is_chosen: &[bool],
    backward: impl Fn(&Pull<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) {
    let node = Node::new(inputs.into_iter().collect(), Role::Rule(Mutex::new(Some(Arc::new(Trusted(backward))))));
    for (output, tensor) in outputs.iter_mut().enumerate().filter(|(output, _)| is_chosen[*output]) {
        tensor.edge = Some(Edge { node: node.clone(), output });
    }
}

/// Takes a gradient back to the device that its tensor came from.
struct Move(DeviceHandle);

impl Rule for Move {
    fn pull(&self, pull: &Pull<'_>) -> Result<Cotangents> {
        pull.grads.iter().flatten().map(|grad| Ok(Some(Cotangent::Dense(grad.to_device(&self.0)?)))).collect()
    }

    fn keeps_memory(&self) -> bool {
        false
    }
}

pub(crate) fn record_move(source: &Tensor, moved: &mut Tensor) {
    moved.edge = Some(Edge { node: Node::with_rule(&[source], Arc::new(Move(source.device().clone()))), output: 0 });
}

/// Puts the float `outputs` on the tape as one step from `inputs`, whose gradients `backward` gives.
pub fn record_custom(
    inputs: &[&Tensor],
    outputs: &mut [Tensor],
    backward: impl Fn(&Pull<'_>) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) {
    let types: Vec<_> = inputs.iter().map(|input| input.ty().clone()).collect();
    let rule = Trusted(move |pull: &Pull<'_>| {
        let (grads, count) = (backward(pull)?, types.len());
        ensure!(grads.len() == count, Value, "backward gave {} gradients for {count} inputs", grads.len());
        let checked = |((grad, ty), &needed): ((Option<Tensor>, _), _)| {
            let grad = grad.filter(|_| needed);
            grad.map(|grad| grad.as_gradient_of(ty, "a gradient from a custom backward")).transpose()
        };
        grads.into_iter().zip(&types).zip(pull.needs).map(checked).collect()
    });
    let node = crate::dispatch::is_recorded(inputs).then(|| Node::with_rule(inputs, Arc::new(rule)));
    for (output, tensor) in outputs.iter_mut().enumerate() {
        tensor.edge = node.clone().filter(|_| tensor.dtype().is_float()).map(|node| Edge { node, output });
    }
}
