//! The value that a tensor is to have in a saved file. It is worked out a few rows at a time, as it is written.

use pelton_formats::source::Sink;
use pelton_ir::{DType, Result, TensorType, ensure};
use pelton_tensor::Tensor;
use pelton_tensor::mode::Mode;

use super::tensor::bytes_of;
use crate::value::Value;

const BLOCK_BYTES: usize = 2 << 20;

/// `base + left @ right`, in the dtype that the file has for it.
pub struct Replacement {
    /// The weight's name, for messages.
    pub name: String,
    pub base: Tensor,
    /// The factors `left` and `right`. The rows of `left` go with the first axis of `base`.
    pub adapter: Option<[Tensor; 2]>,
    pub dtype: DType,
}

impl Replacement {
    /// Stands for the tensor as it is, with no adapter and no conversion.
    pub fn of(tensor: &Tensor) -> Self {
        Self { name: String::new(), base: tensor.detach(), adapter: None, dtype: tensor.dtype() }
    }

    pub(super) fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.base.shape().clone())
    }

    pub(super) fn whole(&self) -> Result<Tensor> {
        self.merged(self.base.clone(), self.adapter.clone())
    }

    pub(super) fn read_in_pieces(&self, sink: Sink<'_>) -> Result<()> {
        let bytes = self.base.ty().known_bytes();
        if self.adapter.is_none() && self.base.dtype() == self.dtype {
            return self.base.read_in_pieces(sink);
        }
        if bytes <= BLOCK_BYTES {
            return self.whole()?.read_in_pieces(sink);
        }
        let rows = self.base.shape()[0].known()?;
        let step = (BLOCK_BYTES / (bytes / rows)).max(1);
        for start in (0..rows).step_by(step) {
            let block = |x: &Tensor| x.detach().part(0, start, step.min(rows - start));
            let adapter = self.adapter.as_ref().map(|[left, right]| block(left).map(|left| [left, right.clone()]));
            // A kernel that read a weight in a mapped file would leave it in memory, which copying its bytes does not.
            let base = block(&self.base).and_then(|base| Tensor::from_bytes(base.ty().clone(), &bytes_of(&base)?))?;
            self.merged(base, adapter.transpose()?)?.read_in_pieces(sink)?;
        }
        Ok(())
    }

    fn merged(&self, base: Tensor, adapter: Option<[Tensor; 2]>) -> Result<Tensor> {
        let _mode = Mode { grad: false, autocast: None }.enter();
        let value = match adapter {
            Some([left, right]) if base.dtype() == DType::F64 => Value::Adapted { base, left, right }.tensor()?,
            Some([left, right]) => {
                let [base, left, right] = [base, left, right].map(|x| x.astype(DType::F32));
                Value::Adapted { base: base?, left: left?, right: right? }.tensor()?
            }
            None => base,
        };
        let (stored, Self { name, dtype, .. }) = (value.astype(self.dtype)?, self);
        if value.dtype() != *dtype {
            let infinities = |x: &Tensor| x.abs()?.eq(f64::INFINITY)?.sum_all()?.item::<i64>();
            ensure!(
                infinities(&stored)? == infinities(&value)?,
                Overflow,
                "the weight {name:?} has grown too large for the file's {dtype}"
            );
        }
        Ok(stored)
    }
}
