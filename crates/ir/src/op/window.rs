//! The geometry of slices, convolutions and pooling.

use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

use crate::{DType, Result, Shape, Size, TensorType, ensure};

/// The positions `start + i * step` for `i` in `0..len`. The step may be negative.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    pub start: Size,
    pub step: i64,
    pub len: Size,
}

impl Span {
    pub fn new(start: impl Into<Size>, len: impl Into<Size>) -> Self {
        Self { start: start.into(), step: 1, len: len.into() }
    }
}

/// One span for each axis.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Window(Vec<Span>);

impl Window {
    pub fn whole(shape: &Shape) -> Self {
        Self(shape.iter().map(|len| Span::new(Size::ZERO, len)).collect())
    }

    /// All of `shape`, but for one axis.
    pub fn along(shape: &Shape, axis: usize, span: Span) -> Self {
        let mut window = Self::whole(shape);
        window[axis] = span;
        window
    }

    pub fn shape(&self) -> Shape {
        self.iter().map(|span| &span.len).collect()
    }

    pub fn covers(&self, shape: &Shape) -> bool {
        self.iter().zip(shape.iter()).all(|(span, len)| span.step == 1 && span.start == Size::ZERO && span.len == *len)
    }

    pub(super) fn check_within(&self, shape: &Shape) -> Result<()> {
        ensure!(self.len() == shape.len(), Value, "a window of {} axes does not suit shape {shape}", self.len());
        for (axis, (Span { start, step, len }, size)) in self.iter().zip(shape.iter()).enumerate() {
            let outside = |at: &Size| !at.is_valid() || at.surely_less(&Size::ZERO) || (size - 1).surely_less(at);
            ensure!(
                *step != 0
                    && !(Size::ZERO.surely_less(len) && (outside(start) || outside(&(start + (len - 1) * *step)))),
                Index,
                "{len} positions from {start} in steps of {step} leave axis {axis} of shape {shape}"
            );
        }
        Ok(())
    }
}

impl From<Vec<Span>> for Window {
    fn from(spans: Vec<Span>) -> Self {
        Self(spans)
    }
}

impl Deref for Window {
    type Target = [Span];

    fn deref(&self) -> &[Span] {
        &self.0
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut [Span] {
        &mut self.0
    }
}

/// How a kernel moves along one spatial axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sliding {
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub pad_after: usize,
}

impl Sliding {
    /// Keeps all index arithmetic in kernels far from overflow.
    const LARGEST: usize = i32::MAX as usize;

    /// The distance from a kernel's first tap to just past its last.
    pub fn reach(&self, kernel: &Size) -> Size {
        (kernel - 1) * Size::from(self.dilation) + 1
    }

    /// The spatial shape of the result.
    pub fn positions(axes: &[Self], space: &[Size], kernel: &[Size]) -> Result<Shape> {
        ensure!(
            (1..=3).contains(&axes.len()) && space.len() == axes.len() && kernel.len() == axes.len(),
            Value,
            "needs 1 to 3 spatial axes, as many in the input {} as in the kernel {} and the strides ({})",
            Shape::from(space),
            Shape::from(kernel),
            axes.len()
        );
        let along = |(axis, (len, taps)): (&Self, (&Size, &Size))| {
            let Self { stride, dilation, pad_before, pad_after } = *axis;
            ensure!(
                stride.min(dilation) > 0 && stride.max(dilation).max(pad_before).max(pad_after) <= Self::LARGEST,
                Value,
                "stride {stride} and dilation {dilation} must be positive, and like the padding under 2^31"
            );
            let (padded, reach) = (len + Size::from(pad_before + pad_after), axis.reach(taps));
            ensure!(
                !taps.surely_less(&Size::ONE) && !padded.surely_less(&reach),
                Value,
                "the kernel {} spans {reach}, which does not fit the input {} padded to {padded}",
                Shape::from(kernel),
                Shape::from(space)
            );
            Ok((padded - reach).floor_div(&stride.into()) + 1)
        };
        axes.iter().zip(space.iter().zip(kernel)).map(along).collect()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Convolution {
    pub axes: SmallVec<[Sliding; 2]>,
    pub groups: usize,
}

impl Convolution {
    pub(super) fn output(&self, x: &Shape, weight: &Shape) -> Result<Shape> {
        let (rank, groups) = (self.axes.len() + 2, Size::from(self.groups));
        ensure!(
            x.len() == rank && weight.len() == rank,
            Value,
            "the input {x} and the weight {weight} must both have {rank} dimensions"
        );
        ensure!(
            (1..=Sliding::LARGEST).contains(&self.groups)
                && (weight[0].floor_div(&groups) * &groups).may_equal(&weight[0]),
            Value,
            "the weight {weight} has {} filters, which do not divide into {groups} groups",
            weight[0]
        );
        let channels = &weight[1] * &groups;
        ensure!(
            channels.is_valid() && channels.may_equal(&x[1]),
            Value,
            "the weight {weight} in {groups} group(s) needs {channels} channels, but the input {x} has {}",
            x[1]
        );
        let space = Sliding::positions(&self.axes, &x[2..], &weight[2..])?;
        Ok([&x[0], &weight[0]].into_iter().chain(space.iter()).collect())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pooling {
    pub axes: SmallVec<[Sliding; 2]>,
    pub kernel: SmallVec<[usize; 2]>,
}

impl Pooling {
    pub(super) fn output(&self, x: &Shape) -> Result<Shape> {
        ensure!(x.len() > 2, Value, "the input {x} needs a batch axis, a channel axis and spatial axes");
        let kernel = TensorType::new(DType::I64, self.kernel.iter().copied().collect::<Shape>());
        kernel.check().map_err(|error| error.within("the kernel"))?;
        let space = Sliding::positions(&self.axes, &x[2..], &kernel.shape)?;
        Ok(x[..2].iter().chain(space.iter()).collect())
    }
}
