//! NumPy's indexing: a slice, and then at most one gather over the axes that tensors index.

use std::ops::Range;

use std::slice::from_ref;

use pelton_ir::{BinaryOp, Combine, DType, Op, Result, Shape, Size, Span, Window, bail, ensure};
use smallvec::{SmallVec, smallvec};

use super::Operand;
use crate::dispatch::apply_one;
use crate::{Tensor, trace};

/// One item of a key.
#[derive(Clone)]
pub enum Index {
    At(Size),
    Range {
        start: Option<Size>,
        stop: Option<Size>,
        step: i64,
    },
    NewAxis,
    Ellipsis,
    /// Integer positions along one axis, or a bool mask over as many axes as it has.
    Tensor(Tensor),
}

impl Index {
    fn axes_used(&self) -> usize {
        match self {
            Self::NewAxis | Self::Ellipsis => 0,
            Self::Tensor(mask) if mask.dtype() == DType::Bool => mask.rank(),
            _ => 1,
        }
    }
}

/// For each axis of a result, the source's axis that it is, unless it is new.
pub(crate) type AxisOrigins = SmallVec<[Option<usize>; 4]>;

/// What a key selects.
pub(crate) struct Selection<'a> {
    window: Window,
    /// The window's shape without the axes of integers, and with the new ones.
    shape: Shape,
    origins: AxisOrigins,
    /// Each tensor of the key, with the axes of `shape` that it indexes.
    picks: SmallVec<[(&'a Tensor, Range<usize>); 1]>,
    /// Where the axes of those tensors go among the remaining ones.
    position: usize,
}

impl<'a> Selection<'a> {
    pub fn new(source: &Shape, key: &'a [Index]) -> Result<Self> {
        let used: usize = key.iter().map(Index::axes_used).sum();
        ensure!(used <= source.len(), Index, "{used} indices are too many for shape {source}");
        let ellipses = key.iter().filter(|item| matches!(item, Index::Ellipsis)).count();
        ensure!(ellipses <= 1, Index, "an index can have only one ellipsis");
        let (mut window, mut shape, mut picks) = (Window::whole(source), Shape::default(), SmallVec::new());
        let (mut axis, mut first_pick, mut origins) = (0, None, SmallVec::new());
        for item in key {
            let count = if matches!(item, Index::Ellipsis) { source.len() - used } else { item.axes_used() };
            let sizes = &source[axis..axis + count];
            if matches!(item, Index::At(_) | Index::Tensor(_)) {
                first_pick.get_or_insert(shape.len());
            }
            match item {
                Index::At(at) => {
                    let start = from_end_if_negative(at, &sizes[0]);
                    let is_outside = start.surely_less(&Size::ZERO) || (&sizes[0] - 1).surely_less(&start);
                    ensure!(!is_outside, Index, "index {at} is out of range for axis {axis} of shape {source}");
                    window[axis] = Span::new(start, Size::ONE);
                }
                Index::Range { start, stop, step } => {
                    window[axis] = range(start.as_ref(), stop.as_ref(), *step, &sizes[0])?;
                    shape.push(window[axis].len.clone());
                }
                Index::NewAxis => shape.push(Size::ONE),
                Index::Ellipsis => shape.extend(sizes.iter().cloned()),
                Index::Tensor(pick) => {
                    // The Array API lets a mask's size be zero on any axis.
                    let suits = |(own, size)| own == &Size::ZERO || trace::are_equal(from_ref(own), from_ref(size));
                    let fits = pick.dtype() != DType::Bool || pick.shape().iter().zip(sizes).all(suits);
                    ensure!(
                        fits,
                        Index,
                        "a mask of shape {} does not suit axis {axis} of shape {source}",
                        pick.shape()
                    );
                    picks.push((pick, shape.len()..shape.len() + count));
                    shape.extend(sizes.iter().cloned());
                }
            }
            match item {
                Index::At(_) => {}
                Index::NewAxis => origins.push(None),
                _ => origins.extend((axis..axis + count).map(Some)),
            }
            axis += count;
        }
        shape.extend(source[axis..].iter().cloned());
        origins.extend((axis..source.len()).map(Some));
        // Beside a tensor, an integer counts as one. If anything stands between them, their axes go first.
        let picking = key.iter().map(|item| matches!(item, Index::At(_) | Index::Tensor(_)));
        let are_apart = picking.skip_while(|is_pick| !is_pick).skip_while(|is_pick| *is_pick).any(|is_pick| is_pick);
        Ok(Self { window, shape, origins, picks, position: first_pick.filter(|_| !are_apart).unwrap_or(0) })
    }

    /// The window and its axes, if the key has no tensor.
    pub fn basic(&self) -> Option<(&Window, &AxisOrigins)> {
        self.picks.is_empty().then_some((&self.window, &self.origins))
    }

    pub fn read(&self, x: &Tensor) -> Result<Tensor> {
        let sliced = self.sliced(x)?;
        if self.picks.is_empty() {
            return Ok(sliced);
        }
        let (axis, (order, count)) = (self.position, self.grouping());
        let stride = |axes: &Range<usize>| {
            let later = self.picks.iter().filter(|(_, other)| other.start >= axes.end);
            later.fold(Size::ONE, |stride, (_, other)| stride * Shape::product(&self.shape[other.clone()]))
        };
        sliced.permute(&order)?.take_across(&self.positions(false, stride)?, axis..axis + count)
    }

    fn sliced(&self, x: &Tensor) -> Result<Tensor> {
        x.slice(self.window.clone())?.reshape(self.shape.clone())
    }

    /// The order that brings the picked axes together at `position`, and how many they are.
    fn grouping(&self) -> (Vec<usize>, usize) {
        let picked: Vec<_> = self.picks.iter().flat_map(|(_, axes)| axes.clone()).collect();
        let mut order: Vec<_> = (0..self.shape.len()).filter(|axis| !picked.contains(axis)).collect();
        order.splice(self.position..self.position, picked.iter().copied());
        (order, picked.len())
    }

    /// The sum of the picks' positions, each times the `stride` of its axes. Unless it is to be added to, a single
    /// pick is left for the gather or scatter to check.
    fn positions(&self, is_summand: bool, stride: impl Fn(&Range<usize>) -> Size) -> Result<Tensor> {
        let mut sum: Option<Tensor> = None;
        for (pick, axes) in &self.picks {
            let positions = match pick.dtype() {
                DType::Bool => pick.flat_nonzero()?,
                dtype if !dtype.is_integer() => bail!(Index, "indices must be integers or bool, not {dtype}"),
                _ if self.picks.len() == 1 && !is_summand => pick.as_indices()?,
                _ => pick.check_indices(self.shape[axes.start].clone(), true)?,
            };
            let positions = times(positions, stride(axes))?;
            sum = Some(match sum {
                Some(outer) => {
                    let (a, b) = (outer.shape(), positions.shape());
                    ensure!(a.broadcast(b).is_ok(), Index, "indices of shapes {a} and {b} do not broadcast");
                    outer.add(positions)?
                }
                None => positions,
            });
        }
        Ok(sum.expect("called only with picks"))
    }

    /// One scatter on the target itself, so that nothing else of it is copied. It spans the shortest run of axes outside
    /// which the key takes everything, and the slices and integers in that run become positions too.
    fn scatter(&self, target: &Shape, fitted: impl FnOnce(Shape) -> Result<Tensor>) -> Result<Assignment> {
        let picked = self.picks.iter().flat_map(|(_, axes)| self.origins[axes.clone()].iter().flatten().copied());
        let picked: SmallVec<[_; 4]> = picked.collect();
        let is_whole = |axis: &usize| {
            self.origins.contains(&Some(*axis))
                && !picked.contains(axis)
                && self.window[*axis] == Span::new(Size::ZERO, &target[*axis])
        };
        let end = target.len() - (0..target.len()).rev().take_while(is_whole).count();
        let run = (0..end).take_while(is_whole).count()..end;
        let stride = |axis: usize| Shape::product(&target[axis + 1..run.end]);
        let last_of = |axes: &Range<usize>| self.origins[axes.clone()].last().copied().flatten();
        let picks = self.positions(picked.len() < run.len(), |axes| last_of(axes).map_or(Size::ONE, stride))?;

        let (at, (order, count)) = (self.position, self.grouping());
        let grouped: Shape = order.iter().map(|&axis| &self.shape[axis]).collect();
        let updates = fitted(grouped.spliced(at..at + count, picks.shape()))?.merge_axes(at..at + picks.rank())?;
        // The updates' axes go before, into or after the run. The picks' axis and the new ones go into it.
        let mut origins: Vec<_> = order.iter().map(|&axis| self.origins[axis]).collect();
        origins.splice(at..at + count, [None]);
        let mut order: Vec<_> = (0..origins.len()).collect();
        order.sort_by_key(|&axis| {
            origins[axis].map_or(1, |from| u8::from(from >= run.start) + u8::from(from >= run.end))
        });
        let inside = run.start..order.len() - (target.len() - run.end);
        let lined_up = |positions: Tensor, axis: Option<usize>| {
            positions.along(order.iter().position(|&other| Some(other) == axis).unwrap_or(0), order.len())
        };

        let mut positions = lined_up(picks, Some(at))?;
        for axis in run.clone().filter(|axis| !picked.contains(axis)) {
            let Span { start, step, len } = self.window[axis].clone();
            let steps = times(Tensor::arange(len)?, step.into())?.add(start)?;
            let offsets = times(steps.check_indices(target[axis].clone(), false)?, stride(axis))?;
            positions = positions.add(lined_up(offsets, origins.iter().position(|&origin| origin == Some(axis)))?)?;
        }
        let operands = smallvec![positions.merge_axes(inside.clone())?, updates.permute(&order)?.merge_axes(inside)?];
        let op = Op::Scatter { axis: run.start, combine: Combine::Replace };
        Ok(Assignment { op, operands, carries_old_values: false })
    }
}

fn times(positions: Tensor, factor: Size) -> Result<Tensor> {
    if factor == Size::ONE { Ok(positions) } else { positions.mul(factor) }
}

fn from_end_if_negative(at: &Size, len: &Size) -> Size {
    if trace::is_negative(at) { at + len } else { at.clone() }
}

/// Python's `slice.indices`.
fn range(start: Option<&Size>, stop: Option<&Size>, step: i64, len: &Size) -> Result<Span> {
    ensure!(step != 0, Value, "a slice's step cannot be zero");
    let (lowest, highest) = if step > 0 { (Size::ZERO, len.clone()) } else { ((-1i64).into(), len - 1) };
    let bound = |at: Option<&Size>, default: &Size| {
        at.map_or_else(
            || default.clone(),
            |at| match trace::is_negative(at) {
                true => (at + len).maximum(&lowest),
                false => trace::smaller(at, &highest),
            },
        )
    };
    let (from, to) = if step > 0 { (&lowest, &highest) } else { (&highest, &lowest) };
    let (start, stop) = (bound(start, from), bound(stop, to));
    let distance = if step > 0 { stop - &start } else { &start - stop };
    Ok(Span { start, step, len: distance.maximum(&Size::ZERO).ceil_div(step.saturating_abs()) })
}

/// `x[key] = source`, as one primitive on `x` and the operands that follow it.
pub(crate) struct Assignment {
    pub op: Op,
    pub operands: SmallVec<[Tensor; 2]>,
    /// Whether the operands hold elements of `x`, which are written back.
    pub carries_old_values: bool,
}

pub(crate) fn assignment(x: &Tensor, key: &[Index], source: Operand<'_>) -> Result<Assignment> {
    let selection = Selection::new(x.shape(), key)?;
    let source = source.into_dtype(x.dtype())?;
    let fitted = |shape: Shape| {
        let spare = source.shape().iter().take(source.rank().saturating_sub(shape.len()));
        let source = source.reshape(&source.shape()[spare.take_while(|size| **size == Size::ONE).count()..])?;
        source.broadcast_to(shape).map_err(|error| error.within("assign"))
    };
    let into_window = |part: Tensor, carries_old_values| {
        let window = selection.window.clone();
        let part = part.reshape(window.shape())?;
        let op = Op::SliceUpdate { window, combine: Combine::Replace };
        Ok(Assignment { op, operands: smallvec![part], carries_old_values })
    };
    match selection.picks.as_slice() {
        [] => into_window(fitted(selection.shape.clone())?, false),
        // A number under a mask needs no positions, and so no wait for their count.
        [(mask, axes)] if mask.dtype() == DType::Bool && source.rank() == 0 && !mask.shape().contains(&Size::ZERO) => {
            let ones = std::iter::repeat_n(&Size::ONE, selection.shape.len() - axes.end);
            let mask = mask.reshape(mask.shape().iter().chain(ones).collect::<Shape>())?;
            into_window(selection.sliced(x)?.unless(&mask, &*source)?, true)
        }
        _ => selection.scatter(x.shape(), fitted),
    }
}

impl Tensor {
    /// `self[key]`
    pub fn index(&self, key: &[Index]) -> Result<Self> {
        Selection::new(self.shape(), key)?.read(self)
    }

    /// The axes of `indices` take the place of `axis`.
    pub fn take(&self, indices: &Self, axis: usize) -> Result<Self> {
        ensure!(axis < self.rank(), Axis, "axis {axis} is out of range for {} dimensions", self.rank());
        self.take_across(indices, axis..axis + 1)
    }

    /// The same for row-major positions in a run of axes.
    fn take_across(&self, indices: &Self, axes: Range<usize>) -> Result<Self> {
        let lined_up = indices.as_indices()?.along(axes.start, self.rank() + 1 - axes.len())?;
        apply_one(&Op::Gather { axis: axes.start }, &[self, &lined_up])?
            .reshape(self.shape().spliced(axes, indices.shape()))
    }

    pub fn take_along_axis(&self, indices: &Self, axis: usize) -> Result<Self> {
        apply_one(&Op::Gather { axis }, &[self, &self.indices_along_axis(indices, "take")?])
    }

    pub fn put_along_axis(&self, indices: &Self, values: Operand<'_>, axis: usize, combine: Combine) -> Result<Self> {
        let indices = self.indices_along_axis(indices, "scatter")?;
        apply_one(&Op::Scatter { axis, combine }, &[self, &indices, &*values.into_dtype(self.dtype())?])
    }

    /// With another rank, the primitives would index several axes.
    fn indices_along_axis(&self, indices: &Self, operation: &str) -> Result<Self> {
        let (given, shape) = (indices.shape(), self.shape());
        ensure!(
            given.len() == shape.len(),
            Value,
            "{operation}: indices {given} must have as many axes as shape {shape}"
        );
        indices.as_indices()
    }

    /// These integers in `0..len`. The result fails if one is out of range.
    pub fn check_indices(&self, len: Size, from_end_if_negative: bool) -> Result<Self> {
        self.as_indices()?.then(&Op::CheckIndex { len, from_end_if_negative })
    }

    pub(crate) fn as_indices(&self) -> Result<Self> {
        ensure!(self.dtype().is_integer(), DType, "indices must be integers, not {}", self.dtype());
        // The largest uint64 would wrap to valid negative indices.
        if self.dtype() == DType::U64 { self.binary(BinaryOp::Min, i64::MAX)? } else { self.clone() }.astype(DType::I64)
    }

    /// All elements along one axis of `rank`.
    fn along(&self, axis: usize, rank: usize) -> Result<Self> {
        let ones: Shape = std::iter::repeat_n(Size::ONE, rank).collect();
        self.reshape(ones.with(axis, self.shape().element_count()))
    }
}
