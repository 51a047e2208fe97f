//! Recognises a linear layer that was written out, as exporters do: a product, a bias, and a reshape of the rows.
//!
//! The kernel then adds the bias in registers, and no reshape stands between the product and its epilogue.

use pelton_ir::{BinaryOp, Composite, DType, Graph, Node, NodeKind, Op, Result, Shape, Size, TensorType, ValueId};
use smallvec::{SmallVec, smallvec};

use crate::{Rewriter, Uses};

pub fn form_linear_layers(graph: &Graph) -> Result<Graph> {
    let (uses, mut rewriter) = (Uses::of(graph), Rewriter::new(graph));
    let mut fates = vec![Fate::Stays; graph.nodes().len()];
    for (position, node) in graph.nodes().iter().enumerate() {
        if let Some((layer, followers)) = Layer::starting_at(graph, &uses, node)
            && let Some(&last) = followers.last()
            && matches!(fates[last], Fate::Stays)
        {
            followers.into_iter().chain([position]).for_each(|member| fates[member] = Fate::Goes);
            fates[last] = Fate::Becomes(layer);
        }
        match fates[position] {
            Fate::Stays => rewriter.copy(node)?,
            Fate::Goes => {}
            Fate::Becomes(layer) => {
                let result = layer.emit(&tensor(graph, node.outputs[0]).shape, &mut rewriter)?;
                rewriter.credit(layer.product);
                rewriter.replace(&node.outputs, &[result])?;
            }
        }
    }
    Ok(rewriter.finish())
}

/// A layer takes the place of its last node, where its bias exists.
#[derive(Clone, Copy)]
enum Fate<'a> {
    Stays,
    Goes,
    Becomes(Layer<'a>),
}

#[derive(Clone, Copy)]
struct Layer<'a> {
    product: &'a Node,
    bias: Option<ValueId>,
}

impl<'a> Layer<'a> {
    /// With the positions of the nodes that follow the product.
    fn starting_at(graph: &'a Graph, uses: &Uses, product: &'a Node) -> Option<(Self, SmallVec<[usize; 2]>)> {
        let NodeKind::Op(Op::MatMul | Op::Composite(Composite::Linear)) = product.kind else { return None };
        let (weight, sums) = (tensor(graph, product.inputs[1]), tensor(graph, product.outputs[0]));
        let is_plain = |size: &Size| size.constant().is_some_and(|len| len > 0);
        if weight.dtype != DType::F32 || weight.rank() != 2 || !weight.shape.iter().all(is_plain) {
            return None;
        }
        let features = &sums.shape[sums.rank() - 1..];
        let next = |value| uses.sole_reader(value).map(|at| (at, &graph.nodes()[at]));
        let (mut bias, mut result) = (product.inputs.get(2).copied(), product.outputs[0]);
        let mut followers = SmallVec::new();
        if let Some((at, add)) = next(result)
            && bias.is_none()
            && add.kind == NodeKind::Op(Op::Binary(BinaryOp::Add))
            && let Some(&addend) = add.inputs.iter().find(|&&input| input != result)
            && tensor(graph, addend).shape[..] == *features
        {
            (bias, result) = (Some(addend), add.outputs[0]);
            followers.push(at);
        }
        if let Some((at, Node { kind: NodeKind::Op(Op::Reshape(shape)), .. })) = next(result)
            && shape.ends_with(features)
        {
            followers.push(at);
        }
        Some((Self { product, bias }, followers))
    }

    fn emit(self, result: &Shape, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let [mut x, mut weight] = [0, 1].map(|at| rewriter.value(self.product.inputs[at]));
        if self.product.kind == NodeKind::Op(Op::MatMul) {
            weight = rewriter.apply(Op::Permute(smallvec![1, 0]), &[weight])?;
        }
        let (given, last) = (&rewriter.tensor(x).shape, result.len() - 1);
        if given[..given.len() - 1] != result[..last] {
            x = rewriter.apply(Op::Reshape(result.with(last, given[given.len() - 1].clone())), &[x])?;
        }
        let mut operands: SmallVec<[_; 3]> = smallvec![x, weight];
        operands.extend(self.bias.map(|bias| rewriter.value(bias)));
        rewriter.apply(Composite::Linear.into(), &operands)
    }
}

fn tensor(graph: &Graph, value: ValueId) -> &TensorType {
    graph.type_of(value).tensor().expect("operations take and give tensors")
}
