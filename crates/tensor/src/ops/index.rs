//! NumPy's indexing: a slice, and then at most one gather along the merged axes that tensors index.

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

/// What a key selects.
struct Selection<'a> {
    window: Window,
    /// The window's shape without the axes of integers, and with the new ones.
    shape: Shape,
    /// Each tensor of the key, with the axes of `shape` that it indexes.
    picks: SmallVec<[(&'a Tensor, std::ops::Range<usize>); 1]>,
    /// Where the axes of those tensors go among the remaining ones.
    position: usize,
}

impl<'a> Selection<'a> {
    fn new(source: &Shape, key: &'a [Index]) -> Result<Self> {
        let used: usize = key.iter().map(Index::axes_used).sum();
        ensure!(used <= source.len(), Index, "{used} indices are too many for shape {source}");
        let ellipses = key.iter().filter(|item| matches!(item, Index::Ellipsis)).count();
        ensure!(ellipses <= 1, Index, "an index can have only one ellipsis");
        let (mut window, mut shape, mut picks) = (Window::whole(source), Shape::default(), SmallVec::new());
        let (mut axis, mut first_pick) = (0, None);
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
                    let fits = pick.dtype() != DType::Bool || pick.shape().may_equal(sizes);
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
            axis += count;
        }
        shape.extend(source[axis..].iter().cloned());
        // Beside a tensor, an integer counts as one. If anything stands between them, their axes go first.
        let picking = key.iter().map(|item| matches!(item, Index::At(_) | Index::Tensor(_)));
        let are_apart = picking.skip_while(|is_pick| !is_pick).skip_while(|is_pick| *is_pick).any(|is_pick| is_pick);
        Ok(Self { window, shape, picks, position: first_pick.filter(|_| !are_apart).unwrap_or(0) })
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

    /// Positions along the picked axes, once they are merged into one.
    fn positions(&self) -> Result<Tensor> {
        let mut merged: Option<Tensor> = None;
        for (pick, axes) in &self.picks {
            let len = Shape::product(&self.shape[axes.clone()]);
            let positions = match pick.dtype() {
                DType::Bool => pick.flat_nonzero()?,
                dtype if !dtype.is_integer() => bail!(Index, "indices must be integers or bool, not {dtype}"),
                _ if self.picks.len() == 1 => pick.as_indices()?,
                _ => pick.check_indices(len.clone(), true)?,
            };
            merged = Some(match merged {
                Some(outer) => {
                    let (a, b) = (outer.shape(), positions.shape());
                    ensure!(a.broadcast(b).is_ok(), Index, "indices of shapes {a} and {b} do not broadcast");
                    outer.mul(len)?.add(positions)?
                }
                None => positions,
            });
        }
        Ok(merged.expect("called only with picks"))
    }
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
pub(crate) fn assignment(x: &Tensor, key: &[Index], source: Operand<'_>) -> Result<(Op, SmallVec<[Tensor; 2]>)> {
    let selection = Selection::new(x.shape(), key)?;
    let source = source.into_dtype(x.dtype())?;
    let fitted = |shape: Shape| {
        let spare = source.shape().iter().take(source.rank().saturating_sub(shape.len()));
        let source = source.reshape(&source.shape()[spare.take_while(|size| **size == Size::ONE).count()..])?;
        source.broadcast_to(shape).map_err(|error| error.within("assign"))
    };
    let into_window = |part: Tensor| {
        let window = selection.window.clone();
        let part = part.reshape(window.shape())?;
        Ok((Op::SliceUpdate { window, combine: Combine::Replace }, smallvec![part]))
    };
    match selection.picks.as_slice() {
        [] => return into_window(fitted(selection.shape.clone())?),
        // A number under a mask needs no positions, and so no wait for their count.
        [(mask, axes)] if mask.dtype() == DType::Bool && source.rank() == 0 => {
            let ones = std::iter::repeat_n(&Size::ONE, selection.shape.len() - axes.end);
            let mask = mask.reshape(mask.shape().iter().chain(ones).collect::<Shape>())?;
            return into_window(selection.sliced(x)?.unless(&mask, &*source)?);
        }
        _ => {}
    }
    let (axis, (order, count), positions) = (selection.position, selection.grouping(), selection.positions()?);
    let grouped: Shape = order.iter().map(|&axis| &selection.shape[axis]).collect();
    let selected = grouped[..axis].iter().chain(positions.shape().iter()).chain(&grouped[axis + count..]).collect();
    let updates = fitted(selected)?.merge_axes(axis..axis + positions.rank())?;
    let operands = smallvec![positions.along(axis, updates.rank())?, updates];
    let scatter = Op::Scatter { axis, combine: Combine::Replace };
    if count == 1 && order.is_sorted() && selection.shape == *x.shape() && selection.window.covers(x.shape()) {
        return Ok((scatter, operands));
    }
    let merged = selection.sliced(x)?.permute(&order)?.merge_axes(axis..axis + count)?;
    into_window(merged.absorb(&scatter, &[&operands[0], &operands[1]])?.reshape(grouped)?.unpermute(&order)?)
}

impl Tensor {
    /// `self[key]`
    pub fn index(&self, key: &[Index]) -> Result<Self> {
        let selection = Selection::new(self.shape(), key)?;
        let sliced = selection.sliced(self)?;
        if selection.picks.is_empty() {
            return Ok(sliced);
        }
        let (axis, (order, count)) = (selection.position, selection.grouping());
        sliced.permute(&order)?.merge_axes(axis..axis + count)?.take(&selection.positions()?, axis)
    }

    /// The axes of `indices` take the place of `axis`.
    pub fn take(&self, indices: &Self, axis: usize) -> Result<Self> {
        let (taken, shape) = (self.take_along_axis(&indices.along(axis, self.rank())?, axis)?, self.shape());
        taken.reshape(shape[..axis].iter().chain(indices.shape().iter()).chain(&shape[axis + 1..]).collect::<Shape>())
    }

    pub fn take_along_axis(&self, indices: &Self, axis: usize) -> Result<Self> {
        apply_one(&Op::Gather { axis }, &[self, &indices.as_indices()?])
    }

    pub fn put_along_axis(&self, indices: &Self, values: Operand<'_>, axis: usize, combine: Combine) -> Result<Self> {
        apply_one(&Op::Scatter { axis, combine }, &[self, &indices.as_indices()?, &*values.into_dtype(self.dtype())?])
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
        ensure!(axis < rank, Axis, "axis {axis} is out of range for {rank} dimensions");
        let ones: Shape = std::iter::repeat_n(Size::ONE, rank).collect();
        self.reshape(ones.with(axis, self.shape().element_count()))
    }
}
