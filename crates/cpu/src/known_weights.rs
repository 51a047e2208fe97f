//! Packs a program's weights when it is compiled, so that its first run finds them ready, and so that processes which
//! are forked afterwards share them.

use pelton_compiler::is_product;
use pelton_ir::{Bindings, Composite, Graph, Node, NodeKind, Op, Shape, ValueId};

use crate::layout::Dims;
use crate::ops::{self, product, quantized};
use crate::view::{Operand, View};

/// `inputs` has an entry for each input of the graph, which is present for a weight. The weights are followed through
/// views and into regions, as far as the products and convolutions that read them.
pub(crate) fn pack(graph: &Graph, bindings: &Bindings, inputs: Vec<Option<View>>) {
    let mut known = vec![None; graph.value_count()];
    graph.inputs().iter().zip(inputs).for_each(|(input, weight)| known[input.index()] = weight);
    for node in graph.nodes() {
        let operands = node.inputs.iter().map(|input| known[input.index()].clone());
        match &node.kind {
            NodeKind::Op(op) if op.is_view() => known[node.outputs[0].index()] = viewed(graph, node, op, &known),
            NodeKind::Op(op) => _ = pack_operand(graph, bindings, node, op, &known),
            NodeKind::Cond { .. } => {
                node.kind.regions().for_each(|region| pack(region, bindings, operands.clone().skip(1).collect()))
            }
            NodeKind::Loop { .. } => {
                // The first operands are the loop's state, which changes.
                let captures = operands.enumerate().map(|(at, weight)| weight.filter(|_| at >= node.outputs.len()));
                node.kind.regions().for_each(|region| pack(region, bindings, captures.clone().collect()));
            }
            NodeKind::List(_) | NodeKind::Measure(_) | NodeKind::Callback { .. } => {}
        }
    }
}

/// The node's result, if it is a view of a weight that is the same for all sizes.
fn viewed(graph: &Graph, node: &Node, op: &Op, known: &[Option<View>]) -> Option<View> {
    let (weight, ty) = (known[node.inputs[0].index()].as_ref()?, graph.type_of(node.outputs[0]).tensor().ok()?);
    if op.symbolic_size().is_some() || ty.shape.iter().any(|size| size.constant().is_none()) {
        return None;
    }
    ops::run(op, &[Operand::lent(weight)], &[ty]).ok()?.pop().filter(|view| view.memory() == weight.memory())
}

/// Packs the node's second operand, if that is a weight and the node is a product, with or without an epilogue.
fn pack_operand(graph: &Graph, bindings: &Bindings, node: &Node, op: &Op, known: &[Option<View>]) -> Option<()> {
    let first = if let Op::Fused(fused) = op { &fused.steps()[0].op } else { op };
    if let Op::Composite(Composite::QuantizedLinear { scheme, .. }) = first {
        let x = graph.type_of(node.inputs[0]).tensor().ok()?;
        for part in node.inputs[1..=scheme.parts()].iter().filter_map(|part| known[part.index()].as_ref()) {
            part.mark_as_known_weight();
            quantized::pack_part(part, Shape::product(&x.shape[..x.rank() - 1]).known().ok());
        }
        return Some(());
    }
    let weight = known[node.inputs.get(1).filter(|_| is_product(first))?.index()].as_ref()?;
    let dims = |value: ValueId| -> Option<Dims> {
        graph.type_of(value).tensor().ok()?.bind(bindings).shape.iter().map(|size| size.known().ok()).collect()
    };
    let x = graph.type_of(node.inputs[0]).tensor().ok()?;
    weight.mark_as_known_weight();
    product::pack_weight(first, x, weight, dims(node.inputs[0]).zip(dims(node.outputs[0])));
    Some(())
}
