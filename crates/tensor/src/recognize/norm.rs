//! Layer norm and RMS norm over the last axis. The plain norm is found first, and then takes in a weight and a bias.

use pelton_ir::BinaryOp::{Add, Div, Mul, Sub};
use pelton_ir::UnaryOp::Sqrt;
use pelton_ir::{Composite, Norm, Op, Reduction, Result, Scalar, Size, Span, Term, Window, destructure};

use super::Match;
use super::term::{TracedTerm, is_close};

pub(super) fn find(root: TracedTerm<'_>) -> Option<Match> {
    let quotient = || root.binary(Div).and_then(|[rows, spread]| plain(rows, under_root(spread)?));
    quotient()
        .or_else(|| root.either_order(Mul, |rows, scale| plain(rows, under_inverse_root(scale)?)))
        .or_else(|| root.either_order(Mul, with_weight))
        .or_else(|| root.either_order(Add, with_bias))
}

fn normalized(norm: Norm, eps: f64, operands: &[TracedTerm<'_>]) -> Match {
    Match::new(operands, move |leaves| {
        let flat = leaves[1..].iter().map(|leaf| leaf.merge_axes(0..leaf.rank())).collect::<Result<Vec<_>>>()?;
        leaves[0].layer_norm(norm, 1, flat.first(), flat.get(1), eps)
    })
}

/// `rows / sqrt(padded)`, where `padded` is the mean square plus epsilon.
fn plain<'a>(rows: TracedTerm<'a>, padded: TracedTerm<'a>) -> Option<Match> {
    let (squared, eps) = padded.either_order(Add, |mean, eps| Some((under_square(averaged(mean)?)?, eps.number()?)))?;
    if !(eps > 0.0 && padded.is_column_of(rows)) {
        return None;
    }
    let is_variance_of = |x| centered(squared).is_some_and(|of| of.is(x) || is_offset(of, x));
    match centered(rows).filter(|&x| is_variance_of(x)) {
        Some(x) => Some(normalized(Norm::Layer, eps, &[x])),
        None => squared.is(rows).then(|| normalized(Norm::Rms, eps, &[rows])),
    }
}

fn with_weight<'a>(unit: TracedTerm<'a>, weight: TracedTerm<'a>) -> Option<Match> {
    let (norm, eps, [x, ones]) = unbiased_norm(unit)?;
    let is_plain = matches!(ones.op()?, Op::Full { value: Scalar::Int(1), .. });
    (is_plain && is_parameter_for(weight, x)).then(|| normalized(norm, eps, &[x, weight]))
}

fn with_bias<'a>(weighted: TracedTerm<'a>, bias: TracedTerm<'a>) -> Option<Match> {
    let (norm, eps, [x, weight]) = unbiased_norm(weighted)?;
    is_parameter_for(bias, x).then(|| normalized(norm, eps, &[x, weight.unreshaped(), bias]))
}

fn unbiased_norm(term: TracedTerm<'_>) -> Option<(Norm, f64, [TracedTerm<'_>; 2])> {
    destructure!(term => Composite(Composite::Norm { norm: norm @ (Norm::Layer | Norm::Rms), eps })[x, weight]);
    Some((*norm, *eps, [x, weight]))
}

/// Whether it has one number for each feature. One in the very shape of `x` may be a value inside the norm itself,
/// whose gradient then has two parts.
fn is_parameter_for(parameter: TracedTerm<'_>, x: TracedTerm<'_>) -> bool {
    let Some((features, leading)) = parameter.shape().split_last() else { return false };
    x.shape().last() == Some(features)
        && leading.iter().all(|size| *size == Size::ONE)
        && !(parameter.needs_gradient() && (parameter.shape() == x.shape() || *features == Size::ONE))
}

/// `x` for `1 / sqrt(x)`.
fn under_inverse_root(term: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    term.base(-0.5).or_else(|| under_root(term.binary(Div).filter(|[one, _]| one.number() == Some(1.0))?[1]))
}

/// `x` for `sqrt(x)`.
fn under_root(term: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    term.unary(Sqrt).or_else(|| term.base(0.5))
}

/// `x` for `x * x`.
fn under_square(term: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    term.base(2.0).or_else(|| term.binary(Mul).filter(|[a, b]| a.is(*b)).map(|[x, _]| x))
}

/// `x` for the means of its rows, in whatever shape.
fn averaged(mean: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    let mean = mean.unreshaped();
    if let Some((total, factor)) = mean.scaled() {
        let x = total.reduced_rows(Reduction::Sum)?;
        return is_close(factor * x.shape().last()?.constant()? as f64, 1.0).then_some(x);
    }
    let [total, count] = mean.binary(Div)?;
    let Op::Full { value: Scalar::Size(len), ty } = count.op()? else { return None };
    total.reduced_rows(Reduction::Sum).filter(|x| ty.rank() == 0 && x.shape().last() == Some(len))
}

/// `x` for `x - mean(x)`.
fn centered(term: TracedTerm<'_>) -> Option<TracedTerm<'_>> {
    let [x, mean] = term.binary(Sub)?;
    (mean.is_column_of(x) && averaged(mean)?.is(x)).then_some(x)
}

/// Whether it is `x - x[..., :1]`, which has the variance of `x`, and is where `var` begins.
fn is_offset(term: TracedTerm<'_>, x: TracedTerm<'_>) -> bool {
    let first_column = |last| Op::Slice(Window::along(x.shape(), last, Span::new(Size::ZERO, Size::ONE)));
    term.binary(Sub).zip(x.last_axis()).is_some_and(|([from, offset], last)| {
        from.is(x) && offset.detached_or_not().operands(first_column(last)).is_some_and(|[whole]| whole.is(x))
    })
}
