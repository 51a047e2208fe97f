//! Which elements of its base a view shows, and in what arrangement.
//!
//! A layout speaks of logical positions alone, never of memory. So a view behaves alike on every device and in a trace.

use pelton_ir::{BinaryOp, Bindings, Combine, Op, Result, Shape, Size, Span, Window, ensure};
use smallvec::{SmallVec, smallvec};

use crate::Tensor;
use crate::ops::{Assignment, AxisOrigins};

/// A write to fewer than one in so many elements of a tensor is cheaper as a scatter than as a copy of it all.
const SPARSE_WRITE: i64 = 16;

/// The operands of a write that follow the base.
type Operands = SmallVec<[Tensor; 2]>;

/// The stages that lead from a base to its view. Any run of slices, permutations and broadcasts makes one stage, so only
/// a reshape adds another. Without a stage, the view shows the base as it is.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Layout(Vec<Stage>);

/// Reshapes a tensor to `source`, cuts out `window`, and arranges that as `shape`.
#[derive(Clone, PartialEq)]
struct Stage {
    source: Shape,
    window: Window,
    /// For each axis of `shape`, the window's axis that runs along it. The window's other axes have size 1.
    origins: AxisOrigins,
    shape: Shape,
}

/// Taking a further view. Each method gets the shape of the view that `self` describes.
impl Layout {
    /// `window` of the view, with the axes that `origins` lists.
    pub fn selected(&self, from: &Shape, window: &Window, origins: &[Option<usize>]) -> Self {
        self.changed(from, |stage| {
            for (inner, outer) in window.iter().zip(&stage.origins).filter_map(|(span, at)| Some((span, (*at)?))) {
                let Span { start, step, .. } = &stage.window[outer];
                // The step of a single position means nothing, and could overflow.
                let both = if inner.len == Size::ONE { 1 } else { step.saturating_mul(inner.step) };
                stage.window[outer] = Span { start: start + &inner.start * *step, step: both, len: inner.len.clone() };
            }
            stage.arrange(origins, origins.iter().map(|at| at.map_or(&Size::ONE, |at| &window[at].len)).collect());
        })
    }

    pub fn permuted(&self, from: &Shape, order: &[usize]) -> Self {
        let origins: AxisOrigins = order.iter().copied().map(Some).collect();
        self.changed(from, |stage| stage.arrange(&origins, order.iter().map(|&axis| &from[axis]).collect()))
    }

    pub fn broadcast(&self, from: &Shape, to: &Shape) -> Self {
        let origin = |axis: usize| (axis + from.len()).checked_sub(to.len()).filter(|&at| from[at] != Size::ONE);
        self.changed(from, |stage| stage.arrange(&(0..to.len()).map(origin).collect::<AxisOrigins>(), to.clone()))
    }

    pub fn reshaped(&self, from: &Shape, to: &Shape) -> Self {
        if long_axes(from).map(|axis| &from[axis]).eq(long_axes(to).map(|axis| &to[axis])) {
            let mut old = long_axes(from);
            let origins: AxisOrigins = to.iter().map(|size| (*size != Size::ONE).then(|| old.next())?).collect();
            return self.changed(from, |stage| stage.arrange(&origins, to.clone()));
        }
        let kept = self.0.len() - usize::from(self.0.last().is_some_and(Stage::only_reshapes));
        Self(self.0[..kept].iter().cloned().chain([Stage::whole(to)]).collect())
    }

    /// The view that `inner` takes of this one.
    pub fn then(&self, inner: &Self) -> Self {
        let kept = self.0.len() - usize::from(!inner.0.is_empty() && self.0.last().is_some_and(Stage::only_reshapes));
        Self([&self.0[..kept], &inner.0].concat())
    }

    /// The same view, of this shape, for a base that has the same elements in any other shape.
    pub fn of_any_shape(&self, shape: &Shape) -> Self {
        self.changed(shape, |_| {})
    }

    pub fn bind(&self, bindings: &Bindings) -> Self {
        let span = |span: &Span| Span { start: span.start.bind(bindings), len: span.len.bind(bindings), ..*span };
        let stage = |stage: &Stage| Stage {
            source: stage.source.bind(bindings),
            window: stage.window.iter().map(span).collect::<Vec<_>>().into(),
            origins: stage.origins.clone(),
            shape: stage.shape.bind(bindings),
        };
        Self(self.0.iter().map(stage).collect())
    }

    fn changed(&self, from: &Shape, change: impl FnOnce(&mut Stage)) -> Self {
        let mut stages = if self.0.is_empty() { vec![Stage::whole(from)] } else { self.0.clone() };
        change(stages.last_mut().expect("there is a stage"));
        Self(stages)
    }
}

/// Questions.
impl Layout {
    /// Whether the view has all of the base's elements, in their row-major order.
    pub fn only_reshapes(&self) -> bool {
        self.0.iter().all(Stage::only_reshapes)
    }

    pub fn is_identity(&self, base: &Shape) -> bool {
        self.only_reshapes() && self.0.last().is_none_or(|stage| stage.shape == *base)
    }

    pub fn equals(&self, other: &Self, base: &Shape) -> bool {
        self == other || (self.is_identity(base) && other.is_identity(base))
    }

    /// Whether one element of the base may stand at several places of the view.
    pub fn repeats_elements(&self) -> bool {
        self.0.iter().any(|stage| stage.shape != stage.shape_without_repeats())
    }

    /// Whether any size in it is a symbol.
    pub fn is_symbolic(&self) -> bool {
        let is_open = |size: &Size| size.constant().is_none();
        self.0.iter().any(|Stage { source, window, shape, .. }| {
            source.iter().chain(shape.iter()).chain(window.iter().map(|span| &span.start)).any(is_open)
        })
    }

    /// Whether strides over a row-major base could describe the view in this shape. That is where a reshape gives a
    /// view in NumPy and PyTorch, and elsewhere theirs gives a copy.
    pub fn has_strides_as(&self, shape: &Shape) -> bool {
        self.only_reshapes() || self.strides_as(shape).is_some()
    }

    /// Whether the view would be contiguous in a row-major base.
    pub fn is_contiguous(&self, shape: &Shape) -> bool {
        self.only_reshapes() || self.strides_as(&shape.merged(0..shape.len())).is_some_and(|it| it[0] == Size::ONE)
    }

    fn strides_as(&self, shape: &Shape) -> Option<Shape> {
        let first = self.0.first()?;
        let mut seen = (&first.source, row_major_strides(&first.source));
        for stage in &self.0 {
            let source = strides_after_reshape(seen.0, &seen.1, &stage.source)?;
            let stride = |at: &Option<usize>| at.map_or(Size::ZERO, |at| &source[at] * stage.window[at].step);
            seen = (&stage.shape, stage.origins.iter().map(stride).collect());
        }
        strides_after_reshape(seen.0, &seen.1, shape)
    }

    /// False only if two views of one base surely have no element in common.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let Some((a, b)) = self.0.first().zip(other.0.first()).filter(|(a, b)| a.source == b.source) else {
            return true;
        };
        let ends = |span: &Span| [span.start.clone(), &span.start + (&span.len - 1) * span.step];
        let precedes = |a, b| ends(a).iter().all(|a| ends(b).iter().all(|b| a.surely_less(b)));
        !a.window.iter().zip(b.window.iter()).any(|(a, b)| precedes(a, b) || precedes(b, a))
    }
}

/// Reading and writing.
impl Layout {
    pub fn read(&self, base: &Tensor) -> Result<Tensor> {
        read(&self.0, base)
    }

    pub fn check_writable(&self) -> Result<()> {
        ensure!(
            !self.repeats_elements(),
            Runtime,
            "cannot change a broadcast view in place, since several of its elements are one element of the tensor that \
             it came from; clone() it first"
        );
        Ok(())
    }

    /// One operation on `base` that puts `part`, which has the view's shape, in the view's place.
    pub fn assignment(&self, base: &Tensor, part: &Tensor) -> Result<Assignment> {
        self.check_writable()?;
        let (mut part, mut stages, mut carries_old_values) = (part.clone(), &self.0[..], false);
        let (op, operands) = loop {
            let replacing = |window: &Window| Op::SliceUpdate { window: window.clone(), combine: Combine::Replace };
            let [earlier @ .., last] = stages else {
                break (replacing(&Window::whole(base.shape())), smallvec![part.reshape(base.shape().clone())?]);
            };
            if earlier.is_empty() && last.source == *base.shape() {
                break (replacing(&last.window), smallvec![last.as_window(&part)?]);
            }
            if is_sparse(&last.shape, &last.source) {
                break scatter(stages, Tensor::arange(last.shape.element_count())?, &part)?;
            }
            part = last.as_window(&part)?;
            if !last.window.covers(&last.source) {
                part = read(earlier, base)?.reshape(last.source.clone())?.absorb(&replacing(&last.window), &[&part])?;
                carries_old_values = true;
            }
            stages = earlier;
        };
        Ok(Assignment { op, operands, carries_old_values })
    }

    /// One operation on the base that does what a scatter along `axis` would do to the view, which has this `shape`. None
    /// unless it writes few of the view's elements.
    pub fn sparse_scatter(
        &self,
        shape: &Shape,
        axis: usize,
        positions: &Tensor,
        part: &Tensor,
    ) -> Result<Option<(Op, Operands)>> {
        if !is_sparse(part.shape(), shape) {
            return Ok(None);
        }
        self.check_writable()?;
        // The positions count along a run of the view's axes, for which the operands have the one axis.
        let (before, after) = (&part.shape()[..axis], &part.shape()[axis + 1..]);
        let (run, stride) = (Shape::product(&shape[axis..shape.len() - after.len()]), Shape::product(after));
        let outer_shape: Shape = before.iter().chain(std::iter::repeat_n(&Size::ONE, after.len() + 1)).collect();
        let outer = Tensor::arange(Shape::product(before))?.reshape(outer_shape)?.mul(run.clone())?;
        let inner = Tensor::arange(stride.clone())?.reshape(after)?;
        let in_view = outer.add(positions.check_indices(run, true)?)?.mul(stride)?.add(inner)?;
        let in_view = in_view.broadcast_to(part.shape().clone())?.reshape([part.shape().element_count()])?;
        scatter(&self.0, in_view, part).map(Some)
    }

    /// A copy of `base` with `part` in the view's place.
    pub fn written(&self, base: &Tensor, part: &Tensor) -> Result<Tensor> {
        let Assignment { op, operands, .. } = self.assignment(base, part)?;
        base.clone().absorb(&op, &operands.iter().collect::<SmallVec<[_; 2]>>())
    }
}

fn is_sparse(part: &Shape, whole: &Shape) -> bool {
    (part.element_count() * SPARSE_WRITE).surely_less(&whole.element_count())
}

/// The operation on the base that puts the elements of `part` at these row-major positions of the view.
fn scatter(stages: &[Stage], positions: Tensor, part: &Tensor) -> Result<(Op, Operands)> {
    let positions = stages.iter().rev().try_fold(positions, |at, stage| stage.positions_in_source(&at))?;
    let part = part.reshape(positions.shape().clone())?;
    Ok((Op::Scatter { axis: 0, combine: Combine::Replace }, smallvec![positions, part]))
}

fn read(stages: &[Stage], base: &Tensor) -> Result<Tensor> {
    stages.iter().try_fold(base.clone(), |x, stage| {
        let arranged = x.reshape(stage.source.clone())?.slice(stage.window.clone())?.permute(&stage.order())?;
        arranged.reshape(stage.shape_without_repeats())?.broadcast_to(stage.shape.clone())
    })
}

impl Stage {
    fn whole(shape: &Shape) -> Self {
        let origins = (0..shape.len()).map(Some).collect();
        Self { source: shape.clone(), window: Window::whole(shape), origins, shape: shape.clone() }
    }

    /// Gives the result a new shape, each of whose axes is one of the old ones or new.
    fn arrange(&mut self, origins: &[Option<usize>], shape: Shape) {
        self.origins = origins.iter().map(|at| self.origins[(*at)?]).collect();
        self.shape = shape;
    }

    fn only_reshapes(&self) -> bool {
        let long = || long_axes(&self.shape).map(|axis| self.origins[axis]);
        self.window.covers(&self.source) && long().all(|origin| origin.is_some()) && long().is_sorted()
    }

    fn shape_without_repeats(&self) -> Shape {
        self.origins.iter().map(|at| at.map_or(&Size::ONE, |at| &self.window[at].len)).collect()
    }

    /// The permutation of the window's axes. Those that the result lacks stay where they are.
    fn order(&self) -> SmallVec<[usize; 4]> {
        let mut kept = self.origins.iter().flatten().copied();
        let place = |axis| if self.origins.contains(&Some(axis)) { kept.next().unwrap_or(axis) } else { axis };
        (0..self.window.len()).map(place).collect()
    }

    /// The result's elements, arranged as in the window.
    fn as_window(&self, result: &Tensor) -> Result<Tensor> {
        let order = self.order();
        result.reshape(order.iter().map(|&axis| &self.window[axis].len).collect::<Shape>())?.unpermute(&order)
    }

    /// From row-major positions in the result to those in the source.
    fn positions_in_source(&self, positions: &Tensor) -> Result<Tensor> {
        let (own, source) = (row_major_strides(&self.shape), row_major_strides(&self.source));
        let first = self.window.iter().zip(source.iter()).fold(Size::ZERO, |sum, (span, by)| sum + &span.start * by);
        let mut axes = long_axes(&self.shape).filter_map(|axis| Some((axis, self.origins[axis]?)));
        axes.try_fold(positions.mul(0)?.add(first)?, |sum, (axis, origin)| {
            let steps = positions.binary(BinaryOp::FloorDiv, own[axis].clone())?;
            let coordinates = steps.binary(BinaryOp::Rem, self.shape[axis].clone())?;
            sum.add(coordinates.mul(&source[origin] * self.window[origin].step)?)
        })
    }
}

/// The axes whose size is not 1.
fn long_axes(shape: &Shape) -> impl DoubleEndedIterator<Item = usize> {
    (0..shape.len()).filter(|&axis| shape[axis] != Size::ONE)
}

fn row_major_strides(shape: &Shape) -> Shape {
    (0..shape.len()).map(|axis| Shape::product(&shape[axis + 1..])).collect()
}

/// None unless each new axis lies within one run of evenly spaced elements.
fn strides_after_reshape(from: &Shape, strides: &Shape, to: &Shape) -> Option<Shape> {
    // Each run's length and stride, from the innermost.
    let mut runs: SmallVec<[(Size, &Size); 4]> = SmallVec::new();
    for axis in long_axes(from).rev() {
        match runs.last_mut() {
            Some((len, stride)) if strides[axis] == &*len * *stride => *len = &*len * &from[axis],
            _ => runs.push((from[axis].clone(), &strides[axis])),
        }
    }
    let mut result: Shape = to.iter().map(|_| Size::ONE).collect();
    let (mut run, mut taken) = (0, Size::ONE);
    for axis in long_axes(to).rev() {
        let (len, stride) = runs.get(run)?;
        result[axis] = &taken * *stride;
        taken = taken * &to[axis];
        if taken == *len {
            (run, taken) = (run + 1, Size::ONE);
        }
    }
    // The outermost run takes all that is left, since a size that was inferred from symbols may not multiply back.
    (run + 1 >= runs.len()).then_some(result)
}
