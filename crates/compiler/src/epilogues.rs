//! Joins a product or a convolution with the elementwise loop that reads it first, so that the loop can run on each
//! block of sums while that is in cache. It follows loop fusion, which has made one node of each chain.

use std::sync::Arc;

use pelton_ir::{Composite, DType, Fused, FusedStep, Graph, Node, NodeKind, Op, Result, ValueId};

use crate::{Rewriter, Uses};

/// Whether a fused operation that begins with this is a product with an epilogue.
pub fn is_product(op: &Op) -> bool {
    op.as_convolution().is_some()
        || matches!(
            op,
            Op::MatMul | Op::IntegerMatMul | Op::Composite(Composite::Linear | Composite::QuantizedLinear { .. })
        )
}

/// Whether the product's factors are bytes, and its sums int32.
pub fn is_integer_product(op: &Op) -> bool {
    matches!(op, Op::IntegerMatMul | Op::Composite(Composite::IntegerConv(_)))
}

pub fn fuse_epilogues(graph: &Graph) -> Result<Graph> {
    let (uses, nodes) = (Uses::of(graph), graph.nodes());
    // For each loop, the last of the products that wait for it.
    let mut products = vec![None; nodes.len()];
    for (position, node) in nodes.iter().enumerate() {
        if let NodeKind::Op(op) = &node.kind
            && is_product(op)
            && Fused::admits(op)
            && let Some(&reader) = uses.readers(node.outputs[0]).first()
            && (is_integer_product(op) || graph.type_of(node.outputs[0]).tensor()?.dtype.widened() == DType::F32)
            && is_epilogue(graph, &nodes[reader], node.outputs[0])
        {
            products[reader] = Some(position);
        }
    }
    let mut is_joined = vec![false; nodes.len()];
    products.iter().flatten().for_each(|&product| is_joined[product] = true);
    let mut rewriter = Rewriter::new(graph);
    for (position, node) in nodes.iter().enumerate().filter(|&(position, _)| !is_joined[position]) {
        match products[position] {
            Some(product) => {
                let sums = nodes[product].outputs[0];
                let has_other_uses = uses.is_output(sums) || uses.readers(sums).iter().any(|&at| at != position);
                join(&nodes[product], node, has_other_uses, &mut rewriter)?;
            }
            None => rewriter.copy(node)?,
        }
    }
    Ok(rewriter.finish())
}

/// Whether the node is elementwise, and all its results have the shape of `sums`.
fn is_epilogue(graph: &Graph, node: &Node, sums: ValueId) -> bool {
    let NodeKind::Op(op) = &node.kind else { return false };
    let suits = |step: &FusedStep| step.op.is_elementwise() || matches!(step.op, Op::Full { .. });
    let is_elementwise = op.is_elementwise() || matches!(op, Op::Fused(fused) if fused.steps().iter().all(suits));
    let Ok(sums) = graph.type_of(sums).tensor() else { return false };
    let fits = |&result: &ValueId| graph.type_of(result).tensor().is_ok_and(|ty| ty.shape == sums.shape);
    is_elementwise && !op.can_fail_on_values(sums.dtype) && node.outputs.iter().all(fits)
}

/// The product's operands come first. If `keeps_sums`, the product itself is the last result.
fn join(product: &Node, reader: &Node, keeps_sums: bool, rewriter: &mut Rewriter<'_>) -> Result<()> {
    let ([NodeKind::Op(first), NodeKind::Op(op)], sums) = ([&product.kind, &reader.kind], product.outputs[0]) else {
        unreachable!("only operations are joined")
    };
    let mut operands = product.inputs.clone();
    let sums_number = operands.len() + reader.inputs.iter().filter(|&&input| input != sums).count();
    let number_operand = |&input: &ValueId| {
        operands.extend((input != sums).then_some(input));
        if input == sums { sums_number } else { operands.len() - 1 }
    };
    let numbers: Vec<_> = reader.inputs.iter().map(number_operand).collect();
    let renumber = |&old: &usize| numbers.get(old).copied().unwrap_or_else(|| old - numbers.len() + sums_number + 1);
    let mut steps = vec![FusedStep { op: first.clone(), inputs: (0..product.inputs.len()).collect() }];
    let mut results: Vec<_> = if let Op::Fused(fused) = op {
        let moved =
            |step: &FusedStep| FusedStep { op: step.op.clone(), inputs: step.inputs.iter().map(renumber).collect() };
        steps.extend(fused.steps().iter().map(moved));
        fused.results().iter().map(renumber).collect()
    } else {
        steps.push(FusedStep { op: op.clone(), inputs: numbers.iter().copied().collect() });
        vec![sums_number + 1]
    };
    let mut replaced = reader.outputs.to_vec();
    if keeps_sums {
        results.push(sums_number);
        replaced.push(sums);
    }
    let fused = Op::Fused(Arc::new(Fused::new(operands.len(), steps, results)?));
    let outputs = rewriter.push(NodeKind::Op(fused), &rewriter.values(&operands))?;
    rewriter.credit(product);
    rewriter.replace(&replaced, &outputs)
}
