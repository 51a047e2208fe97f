//! Hands a float32 product a weight in half precision as it is stored, in place of its widened copy.
//!
//! The kernel then converts the weight block by block or in registers, so no run holds it in float32.

use pelton_ir::{Composite, DType, Few, Graph, Op, Result, Term, ValueId};

use crate::{Rewriter, rewrite};

pub fn pass_half_weights(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |rewriter, term| {
        let Some((op @ (Op::MatMul | Op::Composite(Composite::Linear)), operands)) = term.origin() else {
            return Ok(None);
        };
        let mut inputs: Few<_> = operands.iter().map(|operand| rewriter.value(operand.value)).collect();
        inputs[1] = before_widening(rewriter, inputs[1])?.unwrap_or(inputs[1]);
        rewriter.apply(op.clone(), &inputs).map(Some)
    })
}

/// The same matrix in half precision, if it is an input of the graph that was only widened and perhaps transposed.
fn before_widening(rewriter: &mut Rewriter<'_>, factor: ValueId) -> Result<Option<ValueId>> {
    let Some((op, source)) = rewriter.term(factor).source() else { return Ok(None) };
    if let Op::Permute(_) = op {
        let (permute, source) = (op.clone(), source.value);
        return before_widening(rewriter, source)?.map(|stored| rewriter.apply(permute, &[stored])).transpose();
    }
    let is_stored = source.node().is_none() && source.ty().dtype.is_half() && source.ty().rank() == 2;
    Ok((*op == Op::Cast(DType::F32) && is_stored).then_some(source.value))
}
