//! Turns a sum of many thin products into one product: `a₁ᵀ b₁ + a₂ᵀ b₂ + …` is `(a₁; a₂; …)ᵀ (b₁; b₂; …)`.
//!
//! This is the gradient of a weight that an unrolled loop uses at each step. Its bias's gradient, a sum of sums over
//! rows, becomes one sum likewise. Only the order of the additions changes.

use pelton_ir::{Axes, BinaryOp, DType, Graph, GraphTerm, Op, Reduction, Result, Size, Term, ValueId, destructure};
use smallvec::smallvec;

use super::{FEWEST_MERGED, likely_rows};
use crate::{Rewriter, Uses, rewrite};

/// Up to this many elements, copying a matrix costs less than launching a reduction and an addition for it.
const SMALL_MATRIX: i64 = 8192;

/// The pass leaves dead nodes behind, and may stack the same matrices twice, so a clean-up should follow it.
pub fn merge_accumulations(graph: &Graph) -> Result<Graph> {
    let uses = Uses::of(graph);
    rewrite(graph, |rewriter, sum| {
        let next = uses.sole_reader(sum.value).and_then(|reader| graph.nodes()[reader].outputs.first());
        let is_partial = || next.is_some_and(|&next| addends(graph.term(next)).is_some());
        match addends(sum).filter(|_| !is_partial()) {
            Some(pair) => merged(&all_addends(pair, &uses), &uses, rewriter),
            None => Ok(None),
        }
    })
}

/// Matches an addition without broadcasting. Half precision is left out: it rounds each partial sum, which a product
/// would not.
fn addends(sum: GraphTerm<'_>) -> Option<[GraphTerm<'_>; 2]> {
    let is_wide = matches!(sum.ty().dtype, DType::F32 | DType::F64);
    sum.binary(BinaryOp::Add).filter(|pair| is_wide && pair.iter().all(|addend| addend.ty() == sum.ty()))
}

/// What a tree of additions adds, in the order of the graph. The tree ends at a sum that has other readers.
fn all_addends<'a>(pair: [GraphTerm<'a>; 2], uses: &Uses) -> Vec<GraphTerm<'a>> {
    let (mut terms, mut pending) = (Vec::new(), pair.to_vec());
    while let Some(term) = pending.pop() {
        match uses.private(term).and_then(addends) {
            Some(pair) => pending.extend(pair),
            None => terms.push(term),
        }
    }
    terms.sort_by_key(|term| term.value.index());
    terms
}

/// A matrix, or its transpose, whose rows an addend sums over.
#[derive(Clone, Copy)]
struct Rows<'a> {
    matrix: GraphTerm<'a>,
    is_transposed: bool,
}

impl<'a> Rows<'a> {
    /// Looks through a transposition, so that the sums that read one matrix all stack it alike.
    fn of(matrix: GraphTerm<'a>, is_transposed: bool) -> Self {
        match untransposed(matrix) {
            Some(matrix) => Self { matrix, is_transposed: !is_transposed },
            None => Self { matrix, is_transposed },
        }
    }

    /// How many rows there are, and how long they are.
    fn sizes(self) -> Option<(&'a Size, i64)> {
        let [first, second] = &self.matrix.shape()[..] else { return None };
        let (rows, cols) = if self.is_transposed { (second, first) } else { (first, second) };
        Some((rows, cols.constant()?))
    }
}

/// Whether there are enough matrices, and their rows add up to a short expression.
fn can_stack<'a>(matrices: impl ExactSizeIterator<Item = Rows<'a>>) -> bool {
    let (count, mut symbols) = (matrices.len(), matrices.filter_map(|rows| rows.sizes()?.0.as_symbol()));
    count >= FEWEST_MERGED && symbols.next().is_none_or(|first| symbols.all(|other| other == first))
}

/// The factors `a` and `b` of an addend `aᵀ b`, if they are together smaller than the addend.
fn thin_product<'a>(term: GraphTerm<'a>, uses: &Uses) -> Option<[Rows<'a>; 2]> {
    let turned = untransposed(uses.private(term)?);
    destructure!(uses.private(turned.unwrap_or(term))? => MatMul[a, b]);
    if a.ty().dtype != b.ty().dtype {
        return None;
    }
    let (a, b) = (Rows::of(a, true), Rows::of(b, false));
    let ((k, m), (b_rows, n)) = (a.sizes()?, b.sizes()?);
    let is_thin = k == b_rows && likely_rows(k)?.saturating_mul(m.saturating_add(n)) <= m.saturating_mul(n);
    is_thin.then_some(if turned.is_some() { [b, a] } else { [a, b] })
}

/// The small matrix whose rows an addend sums.
fn row_sum<'a>(term: GraphTerm<'a>, uses: &Uses) -> Option<Rows<'a>> {
    destructure!(uses.private(term)? => Reduce { reduction: Reduction::Sum, axes, .. }[matrix]);
    let matrix = Rows::of(matrix, false);
    let (rows, cols) = matrix.sizes()?;
    (*axes == Axes::one(0) && likely_rows(rows)?.saturating_mul(cols) <= SMALL_MATRIX).then_some(matrix)
}

/// The sum of the terms, if enough of them can be merged.
fn merged(terms: &[GraphTerm<'_>], uses: &Uses, rewriter: &mut Rewriter<'_>) -> Result<Option<ValueId>> {
    let products: Vec<_> = terms.iter().filter_map(|&term| thin_product(term, uses)).collect();
    let row_sums: Vec<_> = terms.iter().filter_map(|&term| row_sum(term, uses)).collect();
    let (mut total, rest): (_, Vec<_>) = if can_stack(products.iter().map(|factors| factors[0])) {
        let a = stack(products.iter().map(|factors| factors[0]), rewriter)?;
        let b = stack(products.iter().map(|factors| factors[1]), rewriter)?;
        let a = transpose(a, rewriter)?;
        let rest = terms.iter().filter(|&&term| thin_product(term, uses).is_none());
        (rewriter.apply(Op::MatMul, &[a, b])?, rest.collect())
    } else if can_stack(row_sums.iter().copied()) {
        let rows = stack(row_sums.into_iter(), rewriter)?;
        let sum = Op::Reduce { reduction: Reduction::Sum, axes: Axes::one(0), keep_dims: terms[0].ty().rank() == 2 };
        (rewriter.apply(sum, &[rows])?, terms.iter().filter(|&&term| row_sum(term, uses).is_none()).collect())
    } else {
        return Ok(None);
    };
    for term in rest {
        total = rewriter.apply(Op::Binary(BinaryOp::Add), &[rewriter.value(term.value), total])?;
    }
    Ok(Some(total))
}

/// Gives `x` for the transpose of a matrix `x`.
fn untransposed(term: GraphTerm<'_>) -> Option<GraphTerm<'_>> {
    term.operands(Op::Permute(smallvec![1, 0])).map(|[matrix]| matrix)
}

fn transpose(matrix: ValueId, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
    rewriter.apply(Op::Permute(smallvec![1, 0]), &[matrix])
}

fn stack<'a>(matrices: impl Iterator<Item = Rows<'a>>, rewriter: &mut Rewriter<'_>) -> Result<ValueId> {
    let part = |Rows { matrix, is_transposed }| match is_transposed {
        true => transpose(rewriter.value(matrix.value), rewriter),
        false => Ok(rewriter.value(matrix.value)),
    };
    let parts = matrices.map(part).collect::<Result<Vec<_>>>()?;
    rewriter.apply(Op::Concat { axis: 0 }, &parts)
}
