//! Turns a sum of many thin products into one product: `a₁ᵀ b₁ + a₂ᵀ b₂ + …` is `(a₁; a₂; …)ᵀ (b₁; b₂; …)`.
//!
//! This is the gradient of a weight that an unrolled loop uses at each step. Its bias's gradient, a sum of sums over
//! rows, becomes one sum likewise. Only the order of the additions changes.

use pelton_ir::{Axes, BinaryOp, DType, Graph, Node, NodeKind, Op, Reduction, Result, Size, ValueId};
use smallvec::smallvec;

use super::{FEWEST_MERGED, likely_rows};
use crate::{Rewriter, Uses};

/// Up to this many elements, copying a matrix costs less than launching a reduction and an addition for it.
const SMALL_MATRIX: i64 = 8192;

/// It leaves dead nodes behind, and may stack the same matrices twice.
pub fn merge_accumulations(graph: &Graph) -> Result<Graph> {
    let (sums, mut rewriter) = (Sums { graph, uses: Uses::of(graph) }, Rewriter::new(graph));
    for node in graph.nodes() {
        let terms = if sums.is_addition(node) && !sums.is_partial(node.outputs[0]) { sums.terms(node) } else { vec![] };
        match sums.merged(&terms, &mut rewriter)? {
            Some(total) => rewriter.replace(&node.outputs, &[total])?,
            None => rewriter.copy(node)?,
        }
    }
    Ok(rewriter.finish())
}

struct Sums<'a> {
    graph: &'a Graph,
    uses: Uses,
}

/// A matrix, or its transpose, whose rows a term sums over.
#[derive(Clone, Copy)]
struct Rows {
    value: ValueId,
    is_transposed: bool,
}

impl Sums<'_> {
    /// Whether it adds without broadcasting. Half precision rounds each partial sum, which a product would not.
    fn is_addition(&self, node: &Node) -> bool {
        let ty = || self.graph.type_of(node.outputs[0]);
        node.kind == NodeKind::Op(Op::Binary(BinaryOp::Add))
            && ty().tensor().is_ok_and(|ty| matches!(ty.dtype, DType::F32 | DType::F64))
            && node.inputs.iter().all(|&input| self.graph.type_of(input) == ty())
    }

    /// Whether the value only goes into a larger sum.
    fn is_partial(&self, value: ValueId) -> bool {
        self.uses.sole_reader(value).is_some_and(|reader| self.is_addition(&self.graph.nodes()[reader]))
    }

    /// The node that makes a value for one reader alone.
    fn private_producer(&self, value: ValueId) -> Option<&Node> {
        self.uses.producer(value).filter(|_| self.uses.count(value) == 1).map(|at| &self.graph.nodes()[at])
    }

    /// What a tree of additions adds, in the order of the graph.
    fn terms(&self, root: &Node) -> Vec<ValueId> {
        let (mut terms, mut pending) = (Vec::new(), root.inputs.clone());
        while let Some(value) = pending.pop() {
            match self.private_producer(value) {
                Some(node) if self.is_addition(node) => pending.extend(&node.inputs),
                _ => terms.push(value),
            }
        }
        terms.sort_by_key(|term| term.index());
        terms
    }

    /// How many rows there are, and how long they are.
    fn sizes(&self, Rows { value, is_transposed }: Rows) -> Option<(&Size, i64)> {
        let [first, second] = &self.graph.type_of(value).tensor().ok()?.shape[..] else { return None };
        let (rows, cols) = if is_transposed { (second, first) } else { (first, second) };
        Some((rows, cols.constant()?))
    }

    /// Whether there are enough, and their rows add up to a short expression.
    fn can_stack(&self, matrices: impl ExactSizeIterator<Item = Rows>) -> bool {
        let (count, mut symbols) = (matrices.len(), matrices.filter_map(|rows| self.sizes(rows)?.0.as_symbol()));
        count >= FEWEST_MERGED && symbols.next().is_none_or(|first| symbols.all(|other| other == first))
    }

    /// The factors `a` and `b` of a term `aᵀ b`, if they are together smaller than the term.
    fn thin_product(&self, term: ValueId) -> Option<[Rows; 2]> {
        let node = self.private_producer(term)?;
        let is_turned = is_transposition(node);
        let product = if is_turned { self.private_producer(node.inputs[0])? } else { node };
        let (NodeKind::Op(Op::MatMul), &[a, b]) = (&product.kind, &product.inputs[..]) else { return None };
        let (a, b) = (self.rows(a, true), self.rows(b, false));
        let ((k, m), (b_rows, n)) = (self.sizes(a)?, self.sizes(b)?);
        let is_thin = k == b_rows && likely_rows(k)?.saturating_mul(m.saturating_add(n)) <= m.saturating_mul(n);
        is_thin.then_some(if is_turned { [b, a] } else { [a, b] })
    }

    /// The small matrix whose rows a term sums.
    fn row_sum(&self, term: ValueId) -> Option<Rows> {
        let node = self.private_producer(term)?;
        let NodeKind::Op(Op::Reduce { reduction: Reduction::Sum, axes, .. }) = node.kind else { return None };
        let matrix = self.rows(node.inputs[0], false);
        let (rows, cols) = self.sizes(matrix)?;
        (axes == Axes::one(0) && likely_rows(rows)?.saturating_mul(cols) <= SMALL_MATRIX).then_some(matrix)
    }

    /// Looks through a transposition, so that the sums that read one matrix all stack it alike.
    fn rows(&self, value: ValueId, is_transposed: bool) -> Rows {
        match self.uses.producer(value).map(|at| &self.graph.nodes()[at]) {
            Some(node) if is_transposition(node) => Rows { value: node.inputs[0], is_transposed: !is_transposed },
            _ => Rows { value, is_transposed },
        }
    }

    /// The sum of the terms, if enough of them can be merged.
    fn merged(&self, terms: &[ValueId], rewriter: &mut Rewriter<'_>) -> Result<Option<ValueId>> {
        let products: Vec<_> = terms.iter().filter_map(|&term| self.thin_product(term)).collect();
        let row_sums: Vec<_> = terms.iter().filter_map(|&term| self.row_sum(term)).collect();
        let (mut total, rest): (_, Vec<_>) = if self.can_stack(products.iter().map(|factors| factors[0])) {
            let a = stack(products.iter().map(|factors| factors[0]), rewriter)?;
            let b = stack(products.iter().map(|factors| factors[1]), rewriter)?;
            let a = transpose(a, rewriter)?;
            let rest = terms.iter().filter(|&&term| self.thin_product(term).is_none());
            (rewriter.apply(Op::MatMul, &[a, b])?, rest.collect())
        } else if self.can_stack(row_sums.iter().copied()) {
            let keep_dims = self.graph.type_of(terms[0]).tensor()?.rank() == 2;
            let rows = stack(row_sums.into_iter(), rewriter)?;
            let sum = Op::Reduce { reduction: Reduction::Sum, axes: Axes::one(0), keep_dims };
            (rewriter.apply(sum, &[rows])?, terms.iter().filter(|&&term| self.row_sum(term).is_none()).collect())
        } else {
            return Ok(None);
        };
        for &term in rest {
            total = rewriter.apply(Op::Binary(BinaryOp::Add), &[rewriter.value(term), total])?;
        }
        Ok(Some(total))
    }
}

fn is_transposition(node: &Node) -> bool {
    matches!(&node.kind, NodeKind::Op(Op::Permute(order)) if order[..] == [1, 0])
}

fn transpose(matrix: ValueId, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
    rewriter.apply(Op::Permute(smallvec![1, 0]), &[matrix])
}

fn stack(matrices: impl Iterator<Item = Rows>, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
    let part = |Rows { value, is_transposed }| match is_transposed {
        true => transpose(rewriter.value(value), rewriter),
        false => Ok(rewriter.value(value)),
    };
    let parts = matrices.map(part).collect::<Result<Vec<_>>>()?;
    rewriter.apply(Op::Concat { axis: 0 }, &parts)
}
