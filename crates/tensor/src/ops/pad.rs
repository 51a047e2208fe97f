//! Padding with a constant, which derivatives need. The other modes are in the `ops` crate.

use pelton_ir::{Combine, Op, Result, Scalar, Shape, Size, Span, TensorType, Window, ensure};

use crate::{Tensor, trace};

impl Tensor {
    /// The type of this tensor with so many elements more before and after each axis.
    pub fn padded_type(&self, widths: &[(Size, Size)]) -> Result<TensorType> {
        let shape = self.shape();
        ensure!(widths.len() == self.rank(), Value, "pad: {} pairs of widths do not suit shape {shape}", widths.len());
        let padded = shape.iter().zip(widths).map(|(len, (before, after))| len + before + after);
        let ty = TensorType::new(self.dtype(), padded.collect::<Shape>());
        ty.check().map_err(|error| error.within("pad"))?;
        Ok(ty)
    }

    pub fn pad_axis(
        &self,
        axis: usize,
        before: impl Into<Size>,
        after: impl Into<Size>,
        value: Scalar,
    ) -> Result<Self> {
        let mut widths = vec![(Size::ZERO, Size::ZERO); self.rank()];
        widths[axis] = (before.into(), after.into());
        self.pad(&widths, value)
    }

    /// Adds elements before and after each axis. A negative width removes them.
    pub fn pad(&self, widths: &[(Size, Size)], value: Scalar) -> Result<Self> {
        let ty = self.padded_type(widths)?;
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
        self.full_beside(ty, value)?.absorb(&Op::SliceUpdate { window, combine: Combine::Replace }, &[&kept])
    }
}
