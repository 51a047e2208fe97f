//! How a kernel slides over an input: the attributes that convolutions and pooling share.

use pelton_ir::Sliding;

use super::prelude::*;

/// Padding is put into the input only for a kernel that spans at most so many elements.
const MOST_FILLED: i64 = 1 << 12;

#[derive(Clone, Copy, PartialEq)]
pub enum AutoPad {
    Given,
    Valid,
    /// The odd element of padding goes after the input.
    SameUpper,
    SameLower,
}

pub struct Geometry {
    pub auto_pad: AutoPad,
    pub kernel: Option<Vec<usize>>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Vec<usize>,
}

impl AutoPad {
    /// Shares out padding before and after.
    pub fn share(self, total: &Size) -> (Size, Size) {
        let half = total.floor_div(&2usize.into());
        if self == Self::SameUpper { (half.clone(), total - half) } else { (total - &half, half) }
    }

    pub fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }
}

impl Geometry {
    /// For an operator that ends in a convolution or a pooling, whose kernels have at most three axes.
    pub fn read(a: &Attributes<'_>) -> Self {
        let geometry = Self::read_any_rank(a);
        a.support(geometry.kernel.as_ref().is_none_or(|kernel| kernel.len() <= 3), "a kernel of more than 3 axes");
        geometry
    }

    pub fn read_any_rank(a: &Attributes<'_>) -> Self {
        use AutoPad::*;
        let choices =
            [("NOTSET", Given), ("", Given), ("VALID", Valid), ("SAME_UPPER", SameUpper), ("SAME_LOWER", SameLower)];
        let list = |name, least| a.counts(name, least).unwrap_or_default();
        let (auto_pad, pads) = (a.choice("auto_pad", &choices), list("pads", 0));
        a.require(auto_pad == Given || pads.iter().all(|&pad| pad == 0), "pads and auto_pad exclude each other");
        let kernel = a.counts("kernel_shape", 1);
        Self { auto_pad, kernel, strides: list("strides", 1), dilations: list("dilations", 1), pads }
    }

    /// With the padding that the attributes spell out.
    pub fn axes(&self, count: usize) -> Result<Vec<Sliding>> {
        let fits = |list: &[usize], len: usize| list.is_empty() || list.len() == len;
        ensure!(
            fits(&self.strides, count) && fits(&self.dilations, count) && fits(&self.pads, 2 * count),
            Value,
            "its strides, dilations or pads do not suit {count} spatial axes"
        );
        let or = |list: &[usize], at: usize, default| list.get(at).copied().unwrap_or(default);
        let axis = |at| Sliding {
            stride: or(&self.strides, at, 1),
            dilation: or(&self.dilations, at, 1),
            pad_before: or(&self.pads, at, 0),
            pad_after: or(&self.pads, count + at, 0),
        };
        Ok((0..count).map(axis).collect())
    }

    /// The spatial sizes of a weight, which `kernel_shape` must agree with.
    pub fn kernel_of(&self, weight: &Tensor) -> Result<Vec<usize>> {
        weight.check_rank_from(3, "the weight")?;
        let kernel =
            weight.shape()[2..].iter().map(|len| Ok(trace::specialize(len)? as usize)).collect::<Result<Vec<_>>>()?;
        ensure!(
            self.kernel.as_ref().is_none_or(|given| *given == kernel),
            Value,
            "kernel_shape differs from the weight {}",
            weight.shape()
        );
        Ok(kernel)
    }

    /// The input, and how the kernel slides over it. Padding that depends on a symbolic size is put into the input as
    /// `filler`, if there is one, so that one trace serves every size.
    pub fn fit(&self, x: &Tensor, kernel: &[usize], filler: Option<Scalar>) -> Result<(Tensor, Vec<Sliding>)> {
        ensure!(x.rank() == kernel.len() + 2, Value, "the kernel {kernel:?} does not suit the input {}", x.shape());
        let (mut x, mut axes) = (x.clone(), self.axes(kernel.len())?);
        let span: Shape = axes.iter().zip(kernel).map(|(sliding, &taps)| sliding.reach(&taps.into())).collect();
        let filler = filler.filter(|_| span.element_count().surely_at_most(&MOST_FILLED.into()));
        for (axis, (sliding, &taps)) in (2..).zip(axes.iter_mut().zip(kernel)).filter(|_| self.auto_pad.is_same()) {
            let (len, stride) = (&x.shape()[axis], sliding.stride as i64);
            let total = ((len.ceil_div(stride) - 1) * stride + sliding.reach(&taps.into()) - len).maximum(&Size::ZERO);
            let (before, after) = self.auto_pad.share(&total);
            match filler.clone().filter(|_| total.constant().is_none()) {
                Some(filler) => x = x.pad_axis(axis, before, after, filler)?,
                None => {
                    (sliding.pad_before, sliding.pad_after) =
                        (trace::specialize(&before)? as usize, trace::specialize(&after)? as usize)
                }
            }
        }
        Ok((x, axes))
    }
}
