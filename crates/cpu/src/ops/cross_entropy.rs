use pelton_ir::{DType, Outputs, Result, error};
use pelton_kernels::cross_entropy::{BadTarget, CrossEntropy};
use smallvec::smallvec;

use crate::view::{Operand, Output, View};

pub(super) fn forward(ignore_index: i64, inputs: &[Operand<'_>]) -> Result<Outputs<View>> {
    let (logits, targets) = (inputs[0].row_major()?, inputs[1].row_major()?);
    let per_row = || Output::row_major(DType::F32, targets.dims.clone());
    let (mut loss, mut log_sum_exp, classes) = (per_row()?, per_row()?, logits.dims[1]);
    let kernel = CrossEntropy { logits: logits.data(), classes, targets: targets.data(), ignore_index };
    kernel.forward(loss.data_mut(), log_sum_exp.data_mut()).map_err(|BadTarget(target)| {
        error!(
            Index,
            "target {target} is out of range for {classes} classes; a target must be at least 0 and below \
             {classes}, or the ignore_index {ignore_index}"
        )
    })?;
    Ok(smallvec![loss.finish(), log_sum_exp.finish()])
}

pub(super) fn backward(ignore_index: i64, inputs: &[Operand<'_>]) -> Result<View> {
    let dense = |position: usize| inputs[position].row_major();
    let (grad, logits, targets, log_sum_exp) = (dense(0)?, dense(1)?, dense(2)?, dense(3)?);
    let mut logits_grad = Output::row_major(DType::F32, logits.dims.clone())?;
    let kernel = CrossEntropy { logits: logits.data(), classes: logits.dims[1], targets: targets.data(), ignore_index };
    kernel.backward(grad.data(), log_sum_exp.data(), logits_grad.data_mut());
    Ok(logits_grad.finish())
}
