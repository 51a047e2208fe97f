//! Hands a float32 product a weight in half precision as it is stored, in place of its widened copy.
//!
//! The kernel then converts the weight block by block or in registers, so no run holds it in float32. Likewise a
//! bfloat16 product gets a float32 weight in place of its rounded copy, so that the weight is rounded once, when it is
//! packed.

use pelton_ir::{Composite, DType, Few, Graph, GraphTerm, Op, Result, Term, ValueId};

use crate::{Rewriter, Uses, rewrite};

pub fn pass_half_weights(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    rewrite(graph, |rewriter, term| {
        let Some((op @ (Op::MatMul | Op::Composite(Composite::Linear)), operands)) = term.origin() else {
            return Ok(None);
        };
        let mut inputs: Few<_> = operands.iter().map(|operand| rewriter.value(operand.value)).collect();
        if let Some(weight) = before_rounding(rewriter, operands[1], &uses)? {
            inputs[1] = weight;
            if let Some(bias) = inputs.get_mut(2) {
                *bias = rewriter.apply(Op::Cast(DType::F32), &[*bias])?;
            }
            let sums = rewriter.apply(op.clone(), &inputs)?;
            return rewriter.apply(Op::Cast(DType::BF16), &[sums]).map(Some);
        }
        inputs[1] = before_widening(rewriter, inputs[1])?.unwrap_or(inputs[1]);
        rewriter.apply(op.clone(), &inputs).map(Some)
    })
}

/// The same matrix in float32, if it is an input of the graph that was only rounded to bfloat16 and perhaps transposed,
/// and that nothing else reads. A weight in training has other readers, which share one rounded copy.
fn before_rounding(rewriter: &mut Rewriter<'_>, factor: GraphTerm<'_>, uses: &Uses) -> Result<Option<ValueId>> {
    let (mut term, mut is_transposed) = (factor, false);
    while let Some((op, source)) = uses.private(term).and_then(Term::source) {
        if matches!(op, Op::Permute(order) if order[..] == [1, 0]) {
            is_transposed = !is_transposed;
        } else if *op != Op::Cast(DType::BF16) {
            break;
        }
        term = source;
    }
    let is_stored = term.node().is_none() && term.ty().dtype == DType::F32 && term.ty().rank() == 2;
    if factor.ty().dtype != DType::BF16 || !is_stored || uses.private(term).is_none() {
        return Ok(None);
    }
    let weight = rewriter.value(term.value);
    if is_transposed {
        rewriter.apply(Op::Permute([1, 0].into_iter().collect()), &[weight]).map(Some)
    } else {
        Ok(Some(weight))
    }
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
