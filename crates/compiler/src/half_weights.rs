//! Hands a float32 product a weight in half precision as it is stored, in place of its widened copy.
//!
//! The kernel then converts the weight block by block or in registers, so no run holds it in float32.

use pelton_ir::{Composite, DType, Graph, NodeKind, Op, Result, Term, ValueId};

use crate::Rewriter;

pub fn pass_half_weights(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph);
    for node in graph.nodes() {
        let mut inputs = rewriter.values(&node.inputs);
        if let NodeKind::Op(Op::MatMul | Op::Composite(Composite::Linear)) = node.kind
            && let Some(stored) = before_widening(&mut rewriter, inputs[1])?
        {
            inputs[1] = stored;
        }
        let outputs = rewriter.push(node.kind.clone(), &inputs)?;
        rewriter.credit(node);
        rewriter.replace(&node.outputs, &outputs)?;
    }
    Ok(rewriter.finish())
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
