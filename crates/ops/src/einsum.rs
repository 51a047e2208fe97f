//! Einstein summation, as a series of batched matrix products.

use pelton_ir::Span;

use crate::prelude::*;

pub const OPERATIONS: &[Operation] = &[operation!(einsum(equation, operands))];

/// The name of an axis. The axes that `...` stands for sort first, and are numbered from its right end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Dots(std::cmp::Reverse<usize>),
    Letter(char),
}

/// An operand or a partial result, with a label for each axis.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

pub fn einsum(equation: &str, operands: Vec<Tensor>) -> Result<Tensor> {
    evaluate(equation, &operands).map_err(|error| error.within(&format!("einsum {equation:?}")))
}

fn evaluate(equation: &str, operands: &[Tensor]) -> Result<Tensor> {
    let equation: String = equation.split_whitespace().collect();
    let (inputs, output) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let count = inputs.split(',').count();
    ensure!(count == operands.len(), Value, "names {count} operands, but got {}", operands.len());
    let dtype = operands.iter().try_fold(operands[0].dtype(), |dtype, operand| dtype.promote(operand.dtype()))?;
    let mut terms = Vec::new();
    for (text, operand) in inputs.split(',').zip(operands) {
        let labels = parse(text, operand.rank().saturating_sub(text.replace("...", "").len()))?;
        ensure!(labels.len() == operand.rank(), Value, "{text:?} does not suit shape {}", operand.shape());
        terms.push(Term { tensor: operand.astype(dtype)?, labels });
    }
    let output = output_labels(output, &terms)?;
    let mut terms = broadcast(terms.into_iter().map(Term::diagonals).collect::<Result<_>>()?)?;
    // A half-precision partial result could overflow, and the final one would be rounded twice.
    let has_partial_results = has_partial_results(&terms, &output);
    for term in terms.iter_mut().filter(|_| has_partial_results) {
        term.tensor = term.tensor.astype(dtype.widened())?;
    }
    while terms.len() > 1 {
        let (first, second) = cheapest_pair(&terms, &output);
        let (b, a) = (terms.remove(second), terms.remove(first));
        let wanted: Vec<_> = terms.iter().flat_map(|term| &term.labels).chain(&output).copied().collect();
        terms.push(contract(a, b, &wanted)?);
    }
    let result = terms.remove(0).keeping(|label| output.contains(label))?.arranged(&[&output])?;
    if result.dtype() == dtype.widened() { result.astype(dtype) } else { Ok(result) }
}

/// Whether the equation takes more than one product, or a sum before the product.
fn has_partial_results(terms: &[Term], output: &[Label]) -> bool {
    let sums_alone = |a: &Term, b: &Term| a.labels.iter().any(|it| !output.contains(it) && !b.labels.contains(it));
    match terms {
        [_] => false,
        [a, b] => sums_alone(a, b) || sums_alone(b, a),
        _ => true,
    }
}

fn parse(text: &str, dots: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
    let letter = |letter: char| match letter.is_ascii_alphabetic() {
        true => Ok(Label::Letter(letter)),
        false => bail!(Value, "{letter:?} is not a letter, or part of a single ellipsis"),
    };
    let dots = (0..after.map_or(0, |_| dots)).rev().map(|from_right| Ok(Label::Dots(std::cmp::Reverse(from_right))));
    before.chars().map(letter).chain(dots).chain(after.unwrap_or("").chars().map(letter)).collect()
}

/// Without `->`, the output has the ellipsis and then the letters that occur once, in order.
fn output_labels(text: Option<&str>, terms: &[Term]) -> Result<Vec<Label>> {
    let all: Vec<_> = terms.iter().flat_map(|term| &term.labels).copied().collect();
    let occurrences = |labels: &[Label], label: &Label| labels.iter().filter(|other| *other == label).count();
    let mut implicit: Vec<_> =
        all.iter().filter(|label| matches!(label, Label::Dots(_)) || occurrences(&all, label) == 1).copied().collect();
    implicit.sort_unstable();
    implicit.dedup();
    let Some(text) = text else { return Ok(implicit) };
    let labels = parse(text, implicit.iter().filter(|label| matches!(label, Label::Dots(_))).count())?;
    let is_sound = labels.iter().all(|label| all.contains(label) && occurrences(&labels, label) == 1);
    ensure!(is_sound, Value, "each letter of the output must occur in an operand, and only once in the output");
    Ok(labels)
}

/// Gives each label one size in all terms. An axis of size 1 is dropped rather than repeated, which spares memory.
fn broadcast(terms: Vec<Term>) -> Result<Vec<Term>> {
    let common = |label: &Label| {
        terms.iter().filter_map(|term| term.size(label)).try_fold(Size::ONE, |size, other| {
            match size.broadcast(other) {
                Some(size) => Ok(size),
                None => bail!(Value, "one subscript has both size {size} and size {other}"),
            }
        })
    };
    let spread = |term: &Term| {
        let (mut labels, mut own, mut wanted) = (Vec::new(), Shape::default(), Shape::default());
        for (label, size) in term.labels.iter().zip(term.tensor.shape().iter()) {
            let common = common(label)?;
            if *size != Size::ONE || common == Size::ONE {
                labels.push(*label);
                own.push(size.clone());
                wanted.push(common);
            }
        }
        let tensor = if labels.len() < term.labels.len() { term.tensor.reshape(own)? } else { term.tensor.clone() };
        Ok(Term { tensor: tensor.broadcast_to(wanted)?, labels })
    };
    terms.iter().map(spread).collect()
}

/// The two terms whose product is smallest.
fn cheapest_pair(terms: &[Term], output: &[Label]) -> (usize, usize) {
    /// The estimate for a symbolic size. It is large, since the size may turn out to be.
    const OPEN_SIZE: i64 = 1024;
    let elements = |&(a, b): &(usize, usize)| {
        let others =
            || terms.iter().enumerate().filter(|(at, _)| ![a, b].contains(at)).flat_map(|(_, term)| &term.labels);
        let own = terms[a].labels.iter().chain(terms[b].labels.iter().filter(|label| terms[a].size(label).is_none()));
        let kept = own.filter(|label| output.iter().chain(others()).any(|other| other == *label));
        let sizes = kept.filter_map(|label| terms[a].size(label).or(terms[b].size(label)));
        sizes.map(|size| size.constant().unwrap_or(OPEN_SIZE)).fold(1i64, i64::saturating_mul)
    };
    (0..terms.len())
        .flat_map(|second| (0..second).map(move |first| (first, second)))
        .min_by_key(elements)
        .unwrap_or((0, 1))
}

fn contract(a: Term, b: Term, wanted: &[Label]) -> Result<Term> {
    let a = a.keeping(|label| wanted.contains(label) || b.labels.contains(label))?;
    let b = b.keeping(|label| wanted.contains(label) || a.labels.contains(label))?;
    let (shared, rows): (Vec<_>, Vec<_>) = a.labels.iter().partition(|label| b.labels.contains(label));
    let (batch, summed): (Vec<_>, Vec<_>) = shared.iter().partition(|label| wanted.contains(label));
    let columns: Vec<_> = b.labels.iter().filter(|label| !shared.contains(label)).copied().collect();
    let matrices = |term: &Term, down: &[Label], across: &[Label]| {
        let arranged = term.arranged(&[&batch, down, across])?;
        let middle = batch.len() + down.len();
        arranged.merge_axes(middle..arranged.rank())?.merge_axes(batch.len()..middle)
    };
    let (left, right) = (matrices(&a, &rows, &summed)?, matrices(&b, &summed, &columns)?);
    let product = if summed.is_empty() { left.mul(&right)? } else { left.matmul(&right)? };
    let labels = [batch, rows, columns].concat();
    let shape: Shape = labels.iter().filter_map(|label| a.size(label).or(b.size(label))).collect();
    Ok(Term { tensor: product.reshape(shape)?, labels })
}

impl Term {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn size(&self, label: &Label) -> Option<&Size> {
        self.axis(label).map(|axis| &self.tensor.shape()[axis])
    }

    fn arranged(&self, groups: &[&[Label]]) -> Result<Tensor> {
        self.tensor.permute(&groups.concat().iter().filter_map(|label| self.axis(label)).collect::<Vec<_>>())
    }

    /// Sums over the axes whose labels `keep` refuses.
    fn keeping(mut self, keep: impl Fn(&Label) -> bool) -> Result<Self> {
        let summed: Axes = (0..self.labels.len()).filter(|&axis| !keep(&self.labels[axis])).collect();
        if !summed.is_empty() {
            self.tensor = self.tensor.reduce(Reduction::Sum, summed, false)?.astype(self.tensor.dtype())?;
            self.labels.retain(keep);
        }
        Ok(self)
    }

    /// Takes the diagonal wherever a label is repeated.
    fn diagonals(mut self) -> Result<Self> {
        let repeat = |term: &Self| {
            (0..term.labels.len()).find_map(|b| term.axis(&term.labels[b]).filter(|&a| a < b).zip(Some(b)))
        };
        while let Some((a, b)) = repeat(&self) {
            let (shape, rank) = (self.tensor.shape(), self.labels.len());
            ensure!(
                trace::are_equal(&shape[a..=a], &shape[b..=b]),
                Value,
                "a repeated subscript has unequal sizes in shape {shape}"
            );
            let diagonal = Span { step: trace::specialize(&shape[a])? + 1, ..Span::new(Size::ZERO, &shape[a]) };
            let order: Vec<_> = (0..rank).filter(|axis| ![a, b].contains(axis)).chain([a, b]).collect();
            self.tensor = self.tensor.permute(&order)?.merge_axes(rank - 2..rank)?.narrow(rank - 2, diagonal)?;
            self.labels = order[..rank - 1].iter().map(|&axis| self.labels[axis]).collect();
        }
        Ok(self)
    }
}
