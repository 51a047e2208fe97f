//! Hands a float32 product a weight in half precision as it is stored, in place of its widened copy.
//!
//! The kernel then widens the weight once, into the packed form that it keeps, and not whole in every run.

use pelton_ir::{Composite, DType, Graph, NodeKind, Op, Result, ValueId};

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
    match rewriter.operation(factor) {
        Some((Op::Cast(DType::F32), &[weight])) => {
            let (ty, is_input) = (rewriter.tensor(weight), rewriter.producer(weight).is_none());
            Ok((is_input && ty.dtype.is_half() && ty.rank() == 2).then_some(weight))
        }
        Some((permute @ Op::Permute(_), &[source])) => {
            let permute = permute.clone();
            before_widening(rewriter, source)?.map(|stored| rewriter.apply(permute, &[stored])).transpose()
        }
        _ => Ok(None),
    }
}
