//! Recognises a linear layer that was written out, as exporters do: a product, a bias, and a reshape of the rows.
//!
//! The kernel then adds the bias in registers, and no reshape stands between the product and its epilogue.

use pelton_ir::{BinaryOp, Composite, DType, Graph, GraphTerm, Op, Result, Shape, Size, Term, ValueId, destructure};
use smallvec::{SmallVec, smallvec};

use crate::{Rewriter, Uses, remove_dead_code, rewrite};

pub fn form_linear_layers(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    remove_dead_code(&rewrite(graph, |rewriter, term| {
        let layer = Layer::biased(term, &uses).or_else(|| Layer::reshaped(term, &uses));
        layer.map(|layer| layer.emit(term.shape(), rewriter)).transpose()
    })?)
}

/// Whether each row of the term is a product of that row of its first operand with one matrix.
pub(crate) fn is_layer(term: GraphTerm<'_>) -> bool {
    term.origin().is_some_and(|(op, operands)| {
        matches!(op, Op::Composite(Composite::Linear | Composite::QuantizedLinear { .. }))
            || (*op == Op::MatMul && operands[1].ty().rank() == 2)
    })
}

struct Layer<'a> {
    product: GraphTerm<'a>,
    x: GraphTerm<'a>,
    weight: GraphTerm<'a>,
    bias: Option<GraphTerm<'a>>,
}

impl<'a> Layer<'a> {
    /// Matches a product with a float32 matrix of known sizes, if the product has one reader.
    fn product(product: GraphTerm<'a>, uses: &Uses) -> Option<Self> {
        let (Op::MatMul | Op::Composite(Composite::Linear), operands) = uses.private(product)?.origin()? else {
            return None;
        };
        let (x, weight, bias) = (operands[0], operands[1], operands.get(2).copied());
        let is_plain = |size: &Size| size.constant().is_some_and(|len| len > 0);
        let suits = weight.ty().dtype == DType::F32 && weight.ty().rank() == 2 && weight.shape().iter().all(is_plain);
        suits.then_some(Self { product, x, weight, bias })
    }

    /// Matches `product + bias`.
    fn biased(sum: GraphTerm<'a>, uses: &Uses) -> Option<Self> {
        sum.either_order(BinaryOp::Add, |product, bias| {
            let layer = Self::product(product, uses).filter(|layer| layer.bias.is_none())?;
            (bias.shape()[..] == *layer.features()).then_some(Self { bias: Some(bias), ..layer })
        })
    }

    /// Matches a reshape of a layer's result that keeps the last axis.
    fn reshaped(term: GraphTerm<'a>, uses: &Uses) -> Option<Self> {
        destructure!(term => Reshape(shape)[result]);
        let layer = Self::product(result, uses).or_else(|| Self::biased(uses.private(result)?, uses))?;
        shape.ends_with(layer.features()).then_some(layer)
    }

    fn features(&self) -> &'a [Size] {
        &self.product.shape()[self.product.ty().rank() - 1..]
    }

    /// If the rows of the result are arranged otherwise than those of the input, the input is reshaped.
    fn emit(self, result: &Shape, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
        let [mut x, mut weight] = [self.x, self.weight].map(|term| rewriter.value(term.value));
        if self.product.op() == Some(&Op::MatMul) {
            weight = rewriter.apply(Op::Permute(smallvec![1, 0]), &[weight])?;
        }
        let (given, last) = (self.x.shape(), result.len() - 1);
        if given[..given.len() - 1] != result[..last] {
            x = rewriter.apply(Op::Reshape(result.with(last, given[given.len() - 1].clone())), &[x])?;
        }
        let mut operands: SmallVec<[_; 3]> = smallvec![x, weight];
        operands.extend(self.bias.map(|bias| rewriter.value(bias.value)));
        let layer = rewriter.apply(Composite::Linear.into(), &operands)?;
        rewriter.credit(self.product.node().expect("a product has a node"));
        Ok(layer)
    }
}
