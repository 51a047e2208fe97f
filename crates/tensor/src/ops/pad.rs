use pelton_ir::{BinaryOp, Combine, Op, Result, Scalar, Shape, Size, Span, TensorType, Window, ensure};

use crate::{Tensor, trace};

/// NumPy's modes.
#[derive(Debug, Clone)]
pub enum PadMode {
    Constant(Scalar),
    Edge,
    Reflect,
    Symmetric,
    Wrap,
}

const UNCHANGED: (Size, Size) = (Size::ZERO, Size::ZERO);

impl Tensor {
    /// Adds elements before and after each axis. A negative width removes them.
    pub fn pad(&self, widths: &[(Size, Size)], mode: &PadMode) -> Result<Self> {
        let shape = self.shape();
        ensure!(widths.len() == self.rank(), Value, "pad: {} pairs of widths do not suit shape {shape}", widths.len());
        let padded = shape.iter().zip(widths).map(|(len, (before, after))| len + before + after);
        let ty = TensorType::new(self.dtype(), padded.collect::<Shape>());
        ty.check().map_err(|error| error.within("pad"))?;
        if let PadMode::Constant(value) = mode {
            return self.pad_constant(ty, widths, value);
        }
        let mut changed = widths.iter().enumerate().filter(|(_, widths)| **widths != UNCHANGED);
        changed.try_fold(self.clone(), |x, (axis, (before, _))| {
            let (len, new_len) = (&shape[axis], &ty.shape[axis]);
            ensure!(
                *len != Size::ZERO,
                Value,
                "pad: axis {axis} of shape {shape} is empty, so it has nothing to repeat"
            );
            x.take(&sources(&Self::arange(new_len.clone())?.sub(before.clone())?, len, mode)?, axis)
        })
    }

    pub fn pad_axis(
        &self,
        axis: usize,
        before: impl Into<Size>,
        after: impl Into<Size>,
        value: Scalar,
    ) -> Result<Self> {
        let mut widths = vec![UNCHANGED; self.rank()];
        widths[axis] = (before.into(), after.into());
        self.pad(&widths, &PadMode::Constant(value))
    }

    fn pad_constant(&self, ty: TensorType, widths: &[(Size, Size)], value: &Scalar) -> Result<Self> {
        let (mut kept, mut window) = (Window::whole(self.shape()), Window::whole(&ty.shape));
        let removed = |width: &Size| if trace::is_negative(width) { -width } else { Size::ZERO };
        for (axis, (before, after)) in widths.iter().enumerate() {
            let (whole, start) = (&self.shape()[axis], removed(before));
            let len = whole - &start - removed(after);
            let len = if len == *whole { len } else { len.maximum(&Size::ZERO) };
            window[axis] = Span::new(before + &start, &len);
            kept[axis] = Span::new(start, len);
        }
        let kept = self.slice(kept)?;
        if *kept.shape() == ty.shape {
            return Ok(kept);
        }
        self.full_beside(ty, value.clone())?.absorb(&Op::SliceUpdate { window, combine: Combine::Replace }, &[&kept])
    }
}

/// Folds positions that may lie outside `0..len` back into it.
fn sources(positions: &Tensor, len: &Size, mode: &PadMode) -> Result<Tensor> {
    let mirrored = |period: Size, turn: Size| {
        let phase = positions.binary(BinaryOp::Rem, period)?;
        phase.binary(BinaryOp::Min, phase.neg()?.add(turn)?)
    };
    match mode {
        PadMode::Wrap => positions.binary(BinaryOp::Rem, len.clone()),
        PadMode::Reflect => mirrored((len * 2 - 2).maximum(&Size::ONE), len * 2 - 2),
        PadMode::Symmetric => mirrored(len * 2, len * 2 - 1),
        PadMode::Edge | PadMode::Constant(_) => positions.binary(BinaryOp::Max, 0)?.binary(BinaryOp::Min, len - 1),
    }
}
