//! The updates of Adam and SGD, each in one pass, by PyTorch's formulas.
//!
//! A moment that decays into the subnormals becomes zero. It would otherwise stay at the smallest of them for ever, as
//! it does for a dead unit, and slow each later step many times over.

use std::marker::PhantomData;
use std::ops::Range;

use pelton_runtime::pool;

use crate::rows::TASK_ELEMENTS;
use pelton_simd::{Vector, dispatch, for_lanes};

/// Numbers that an update reads, and the place for their new values.
pub struct State<'a> {
    old: *const f32,
    new: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for borrowed slices, which `update` shares out among threads.
unsafe impl Sync for State<'_> {}

impl<'a> State<'a> {
    pub fn in_place(values: &'a mut [f32]) -> Self {
        let new = values.as_mut_ptr();
        Self { old: new, new, len: values.len(), borrow: PhantomData }
    }

    pub fn moving(old: &'a [f32], new: &'a mut [f32]) -> Self {
        assert_eq!(old.len(), new.len());
        Self { old: old.as_ptr(), new: new.as_mut_ptr(), len: old.len(), borrow: PhantomData }
    }
}

/// Turns the lanes of each state into their new values.
trait Rule<const STATES: usize>: Copy + Sync {
    fn apply<V: Vector>(self, states: [V; STATES], grad: V) -> [V; STATES];
}

fn update<const STATES: usize>(rule: impl Rule<STATES>, states: [State; STATES], grad: &[f32]) {
    #[inline(always)]
    unsafe fn run<V: Vector, const STATES: usize>(
        rule: impl Rule<STATES>,
        states: &[State; STATES],
        grad: &[f32],
        range: Range<usize>,
    ) {
        for_lanes!(V, range, |at| {
            let (grad, mut values) = (at.load(grad), [V::zero(); STATES]);
            for (value, state) in values.iter_mut().zip(states) {
                // SAFETY: each state is as long as the gradient, and the range is this thread's.
                *value = unsafe { at.read(state.old) };
            }
            for (&value, state) in rule.apply(values, grad).iter().zip(states) {
                // SAFETY: as above.
                unsafe { at.write(state.new, value) };
            }
        });
    }
    assert!(states.iter().all(|state| state.len == grad.len()));
    pool::for_each_range(grad.len(), TASK_ELEMENTS, |range| {
        // SAFETY: the lengths were checked, and the ranges do not overlap.
        dispatch!(|V| unsafe { run::<V, STATES>(rule, &states, grad, range) });
    });
}

#[inline(always)]
fn flush<V: Vector>(moment: V) -> V {
    V::select(moment.abs().lt(V::splat(f32::MIN_POSITIVE)), V::zero(), moment)
}

/// `grad + decay * weight`, except that without decay an infinite weight leaves the gradient alone.
#[inline(always)]
fn penalized<V: Vector>(grad: V, decay: f32, weight: V) -> V {
    if decay == 0.0 { grad } else { weight.mul_add(V::splat(decay), grad) }
}

#[derive(Debug, Clone, Copy)]
pub struct Adam {
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    /// Whether the decay shrinks the weight, as in AdamW, rather than adding to the gradient.
    pub decoupled_decay: bool,
    /// The number of this update, from 1.
    pub step: f64,
}

impl Adam {
    /// `max_square` selects AMSGrad.
    pub fn update(self, weight: State, mean: State, square: State, max_square: Option<State>, grad: &[f32]) {
        let (shrink, penalty) =
            if self.decoupled_decay { (self.lr * self.weight_decay, 0.0) } else { (0.0, self.weight_decay) };
        let rule = AdamRule {
            kept_weight: (1.0 - shrink) as f32,
            penalty: penalty as f32,
            mean_rate: (1.0 - self.beta1) as f32,
            kept_square: self.beta2 as f32,
            square_rate: (1.0 - self.beta2) as f32,
            spread_correction: (1.0 - self.beta2.powf(self.step)).sqrt().recip() as f32,
            eps: self.eps as f32,
            step_size: (self.lr / (1.0 - self.beta1.powf(self.step))) as f32,
        };
        match max_square {
            Some(max_square) => update(rule, [weight, mean, square, max_square], grad),
            None => update(rule, [weight, mean, square], grad),
        }
    }
}

#[derive(Clone, Copy)]
struct AdamRule {
    kept_weight: f32,
    penalty: f32,
    mean_rate: f32,
    kept_square: f32,
    square_rate: f32,
    spread_correction: f32,
    eps: f32,
    step_size: f32,
}

impl AdamRule {
    #[inline(always)]
    fn moments<V: Vector>(self, weight: V, mean: V, square: V, grad: V) -> (V, V) {
        let grad = penalized(grad, self.penalty, weight);
        let mean = (grad - mean).mul_add(V::splat(self.mean_rate), mean);
        let square = (grad * V::splat(self.square_rate)).mul_add(grad, square * V::splat(self.kept_square));
        (flush(mean), flush(square))
    }

    #[inline(always)]
    fn step<V: Vector>(self, weight: V, mean: V, square: V) -> V {
        let spread = square.sqrt().mul_add(V::splat(self.spread_correction), V::splat(self.eps));
        (mean / spread).mul_add(V::splat(-self.step_size), weight * V::splat(self.kept_weight))
    }
}

impl Rule<3> for AdamRule {
    #[inline(always)]
    fn apply<V: Vector>(self, [weight, mean, square]: [V; 3], grad: V) -> [V; 3] {
        let (mean, square) = self.moments(weight, mean, square, grad);
        [self.step(weight, mean, square), mean, square]
    }
}

impl Rule<4> for AdamRule {
    #[inline(always)]
    fn apply<V: Vector>(self, [weight, mean, square, max_square]: [V; 4], grad: V) -> [V; 4] {
        let (mean, square) = self.moments(weight, mean, square, grad);
        let max_square = max_square.max(square);
        [self.step(weight, mean, max_square), mean, square, max_square]
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Sgd {
    pub lr: f64,
    pub momentum: f64,
    pub dampening: f64,
    pub weight_decay: f64,
    pub nesterov: bool,
}

impl Sgd {
    /// For PyTorch's first step with momentum, pass a velocity of zeros and no dampening.
    pub fn update(self, weight: State, velocity: Option<State>, grad: &[f32]) {
        match velocity {
            Some(velocity) => update(self, [weight, velocity], grad),
            None => update(self, [weight], grad),
        }
    }
}

impl Rule<1> for Sgd {
    #[inline(always)]
    fn apply<V: Vector>(self, [weight]: [V; 1], grad: V) -> [V; 1] {
        [penalized(grad, self.weight_decay as f32, weight).mul_add(V::splat(-self.lr as f32), weight)]
    }
}

impl Rule<2> for Sgd {
    #[inline(always)]
    fn apply<V: Vector>(self, [weight, velocity]: [V; 2], grad: V) -> [V; 2] {
        let (grad, momentum) = (penalized(grad, self.weight_decay as f32, weight), V::splat(self.momentum as f32));
        let velocity = flush(grad.mul_add(V::splat((1.0 - self.dampening) as f32), velocity * momentum));
        let direction = if self.nesterov { velocity.mul_add(momentum, grad) } else { velocity };
        [direction.mul_add(V::splat(-self.lr as f32), weight), velocity]
    }
}
