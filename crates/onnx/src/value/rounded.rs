//! Quantized values that carry a gradient, which passes through their rounding as if it were the identity.

use pelton_ir::{DType, Result};
use pelton_tensor::Tensor;
use pelton_tensor::autograd::record_custom;

use super::{Element, Value};

/// Integers or codes that were rounded from numbers on the tape. Only floats can be on the tape, so they come twice.
pub struct Rounded {
    pub stored: Value,
    /// The same numbers as float32.
    pub(super) levels: Tensor,
}

impl Value {
    /// The same value, whose gradient goes to `unrounded`: floats of its shape that it was, or could have been,
    /// rounded from. Nothing changes unless those are on the tape.
    pub(crate) fn with_gradient_of(self, unrounded: &Tensor) -> Result<Self> {
        if !unrounded.requires_grad() {
            return Ok(self);
        }
        let attached = |mut exact: Tensor| {
            let ty = unrounded.ty().clone();
            record_custom(&[unrounded], std::slice::from_mut(&mut exact), move |pull| {
                let passed = |grad: &Tensor| grad.astype(ty.dtype)?.reshape(ty.shape.clone());
                Ok(vec![pull.grads[0].as_ref().map(passed).transpose()?])
            });
            exact
        };
        Ok(match self.element()? {
            Element::Plain(DType::Bool) | Element::String => self,
            Element::Plain(dtype) if dtype.is_float() => attached(self.tensor()?).into(),
            _ => {
                let levels = attached(self.numbers()?.astype(DType::F32)?);
                Self::Rounded(Rounded { stored: self.stored().clone(), levels }.into())
            }
        })
    }

    pub(crate) fn is_rounded(&self) -> bool {
        matches!(self, Self::Rounded(_))
    }

    /// Without the gradient of a rounded value.
    pub(crate) fn stored(&self) -> &Self {
        if let Self::Rounded(rounded) = self { &rounded.stored } else { self }
    }

    /// Its numbers as float32, with their gradient.
    pub(crate) fn levels(&self) -> Result<Tensor> {
        if let Self::Rounded(rounded) = self { Ok(rounded.levels.clone()) } else { self.numbers()?.astype(DType::F32) }
    }
}
