//! Padding, which adds elements at both ends of some axes. A negative width removes elements instead.

use crate::prelude::*;
use crate::table::{Argument, Parameter};

pub(crate) const OPERATIONS: &[Operation] =
    &[operation!(pad(x, widths, mode, value)), operation!(pad_as_torch(x, widths, mode, value))];

/// Where the new elements come from. The names are NumPy's.
#[derive(Clone, Copy, PartialEq)]
pub enum PadMode {
    Constant,
    Edge,
    Reflect,
    Symmetric,
    Wrap,
}

impl Parameter for PadMode {
    fn read(argument: &dyn Argument) -> Result<Self> {
        Ok(match argument.text()?.as_str() {
            "constant" => Self::Constant,
            "edge" | "replicate" => Self::Edge,
            "reflect" => Self::Reflect,
            "symmetric" => Self::Symmetric,
            "wrap" | "circular" => Self::Wrap,
            mode => bail!(Value, "pad: the mode must be constant, edge, reflect, symmetric or wrap, not {mode:?}"),
        })
    }
}

/// There is a pair of widths for each axis. Only the constant mode uses `value`, which may be a tensor of one element.
pub fn pad(x: &Tensor, widths: &[(Size, Size)], mode: PadMode, value: Operand<'_>) -> Result<Tensor> {
    if mode == PadMode::Constant {
        let Operand::Number(value) = value else {
            let is_inside =
                x.full_beside(TensorType::new(DType::Bool, x.shape().clone()), true)?.pad(widths, 0.into())?;
            return is_inside.choose(x.pad(widths, 0.into())?, value.into_dtype(x.dtype())?.scalar()?);
        };
        return x.pad(widths, value);
    }
    let (shape, padded) = (x.shape(), x.padded_type(widths)?.shape);
    let mut changed: Vec<_> = (0..x.rank()).filter(|&axis| widths[axis] != (Size::ZERO, Size::ZERO)).collect();
    // The axes that shrink go first, so that no partial result is larger than both the input and the output.
    changed.sort_by_key(|&axis| shape[axis].surely_less(&padded[axis]));
    changed.into_iter().try_fold(x.clone(), |x, axis| {
        let (len, positions) = (&shape[axis], arange(&padded[axis])?.sub(widths[axis].0.clone())?);
        ensure!(*len != Size::ZERO, Value, "pad: axis {axis} of shape {shape} is empty, so it has nothing to repeat");
        let mirrored =
            |period: Size, turn: Size| positions.rem(period).and_then(|at| at.minimum(at.subtracted_from(turn)?));
        let sources = match mode {
            PadMode::Wrap => positions.rem(len.clone()),
            PadMode::Reflect => mirrored((len * 2 - 2).maximum(&Size::ONE), len * 2 - 2),
            PadMode::Symmetric => mirrored(len * 2, len * 2 - 1),
            PadMode::Edge | PadMode::Constant => positions.clamp(0, len - 1),
        };
        x.take(&sources?, axis)
    })
}

/// Removes elements first, so that the mode does not repeat what is cut off.
pub fn crop_then_pad(x: &Tensor, widths: &[(Size, Size)], mode: PadMode) -> Result<Tensor> {
    let side = |pick: fn(&Size, &Size) -> Size| -> Vec<_> {
        widths.iter().map(|(before, after)| (pick(before, &Size::ZERO), pick(after, &Size::ZERO))).collect()
    };
    pad(&x.pad(&side(Size::minimum), 0.into())?, &side(Size::maximum), mode, 0.into())
}

/// PyTorch's padding, which mirrors or wraps an axis at most once. It wraps what is left after cropping, but mirrors
/// the whole input.
pub fn pad_as_torch(x: &Tensor, widths: &[(Size, Size)], mode: PadMode, value: Operand<'_>) -> Result<Tensor> {
    let (shape, mut crops) = (x.shape(), false);
    for (len, (before, after)) in shape.iter().zip(widths) {
        let exceeds = |most: &Size| is_less(most, before) || is_less(most, after);
        let (name, is_too_wide) = match mode {
            PadMode::Reflect => ("reflect", exceeds(&(len.maximum(&Size::ONE) - 1))),
            PadMode::Wrap => ("circular", exceeds(len)),
            PadMode::Edge | PadMode::Symmetric => ("replicate", false),
            PadMode::Constant => ("constant", false),
        };
        let cut = [before, after]
            .into_iter()
            .filter(|width| is_less(width, &Size::ZERO))
            .fold(Size::ZERO, |cut, it| cut - it);
        ensure!(
            !is_too_wide && !is_less(len, &cut),
            Value,
            "pad: ({before}, {after}) in mode '{name}' is too much for the axis of size {len} in shape {shape}"
        );
        crops |= cut != Size::ZERO;
    }
    let y = if crops && mode == PadMode::Wrap { crop_then_pad(x, widths, mode)? } else { pad(x, widths, mode, value)? };
    // A slice would keep all of the input's memory alive.
    if crops { y.copy() } else { Ok(y) }
}
