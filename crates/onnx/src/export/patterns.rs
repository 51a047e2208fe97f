//! Runs of primitives for which ONNX has one operator. Each is found from its last node, whose result it replaces.

use pelton_ir::BinaryOp::{Add, Div, Max, Min, Mul, Sub};
use pelton_ir::CompareOp::{Ge, Gt, Le};
use pelton_ir::UnaryOp::{Neg, Sqrt};
use pelton_ir::{DType, GraphTerm, Op, Reduction, Scalar, Size, Span, Term, ValueId, Window, destructure, lookup};

use super::builder::Attribute;
use super::walk::Walk;
use super::windows;
use super::wire::Wire;

impl<'a, 'g> Walk<'a, 'g> {
    pub fn pattern(&self, result: ValueId) -> Option<Wire<'a>> {
        let patterns = [Self::biased_conv, Self::batch_norm, Self::clip, Self::leaky_relu, Self::mean, Self::top_k];
        patterns.iter().find_map(|pattern| pattern(self, self.graph.term(result)))
    }

    /// The value of a scalar constant. The wires know it also where it was captured from an enclosing graph.
    fn number(&self, term: GraphTerm<'_>) -> Option<f64> {
        match self.wire(term.value).facts().fill.filter(|_| term.shape().is_empty())? {
            Scalar::Int(number) => Some(number as f64),
            Scalar::Float(number) => Some(number),
            _ => None,
        }
    }

    /// The term's wire, if it is float32. Runtimes have most of these operators for no other dtype.
    fn floats(&self, term: GraphTerm<'_>) -> Option<Wire<'a>> {
        (term.ty().dtype == DType::F32).then(|| self.wire(term.value))
    }

    fn biased_conv(&self, result: GraphTerm<'g>) -> Option<Wire<'a>> {
        destructure!(result => Binary(Add)[product, addend]);
        let (op, factors) = product.origin().filter(|(_, it)| it.len() == 2 && self.uses.count(product.value) == 1)?;
        let operands = [factors[0], factors[1], per_channel(addend, product)?].map(|term| self.wire(term.value));
        lookup!(op, {
            Op::Conv(conv) => windows::conv(&operands, conv, product.shape()),
            Op::ConvTranspose { conv, .. } => windows::conv_transpose(&operands, conv, product.shape()),
        })
    }

    /// Matches `x * factor + (bias - mean * factor)`. Without the operator, a loader would take the statistics for
    /// weights.
    fn batch_norm(&self, result: GraphTerm<'g>) -> Option<Wire<'a>> {
        destructure!(result => Binary(Add)[Binary(Mul)[x, factor], shift]);
        let (factor, shift) = (per_channel(factor, x)?, per_channel(shift, x)?);
        let (weight, variance, eps) = self.batch_norm_factor(factor)?;
        let (bias, product) = shift.binary(Sub).map_or((None, shift), |[bias, product]| (Some(bias), product));
        destructure!(product => Binary(Mul)[mean, {factor}]);
        let mean = if bias.is_some() { mean } else { mean.unary(Neg)? };

        let (x, ty) = (self.floats(x)?, factor.ty());
        let or = |term: Option<GraphTerm<'_>>, default: i64| {
            term.map_or_else(|| x.builder.full(default, ty), |term| self.wire(term.value))
        };
        let parameters = [or(weight, 1), or(bias, 0), self.wire(mean.value), self.wire(variance.value)];
        let fits = parameters.iter().all(|parameter| parameter.ty() == *ty);
        fits.then(|| x.apply("BatchNormalization", &parameters, vec![Attribute::float("epsilon", eps)], x.shape()))
    }

    /// The weight, the variance and epsilon in `weight / sqrt(variance + eps)` or `1 / sqrt(variance + eps) * weight`.
    fn batch_norm_factor(&self, factor: GraphTerm<'g>) -> Option<(Option<GraphTerm<'g>>, GraphTerm<'g>, f64)> {
        let (quotient, outer) = factor.binary(Mul).map_or((factor, None), |[a, b]| (a, Some(b)));
        destructure!(quotient => Binary(Div)[numerator, Unary(Sqrt)[Binary(Add)[variance, eps]]]);
        let inner = Some(numerator).filter(|&numerator| self.number(numerator) != Some(1.0));
        outer.and(inner).is_none().then_some((outer.or(inner), variance, self.number(eps)?))
    }

    fn clip(&self, result: GraphTerm<'g>) -> Option<Wire<'a>> {
        let (x, low, high) = self.clamp(result).or_else(|| self.hardtanh(result))?;
        let x = self.floats(x).filter(|_| low <= high)?;
        Some(x.apply("Clip", &[x.number(low), x.number(high)], Vec::new(), x.shape()))
    }

    fn clamp(&self, result: GraphTerm<'g>) -> Option<(GraphTerm<'g>, f64, f64)> {
        destructure!(result => Binary(Min)[Binary(Max)[x, low], high]);
        Some((x, self.number(low)?, self.number(high)?))
    }

    fn hardtanh(&self, result: GraphTerm<'g>) -> Option<(GraphTerm<'g>, f64, f64)> {
        destructure!(result => Select[Compare(Le)[x, floor], low, Select[Compare(Ge)[{x}, ceiling], high, {x}]]);
        let bound = |compared, given| self.number(given).filter(|&given| self.number(compared) == Some(given));
        Some((x, bound(floor, low)?, bound(ceiling, high)?))
    }

    fn leaky_relu(&self, result: GraphTerm<'g>) -> Option<Wire<'a>> {
        destructure!(result => Select[Compare(Gt)[x, zero], {x}, Binary(Mul)[{x}, slope]]);
        let x = self.floats(x).filter(|_| self.number(zero) == Some(0.0))?;
        Some(x.apply("LeakyRelu", &[], vec![Attribute::float("alpha", self.number(slope)?)], x.shape()))
    }

    /// The count must be known, since runtimes disagree on the mean of nothing.
    fn mean(&self, result: GraphTerm<'g>) -> Option<Wire<'a>> {
        destructure!(result => Binary(Div)[Reduce { reduction: Reduction::Sum, axes, keep_dims }[x], count]);
        let (x, count) = (self.floats(x)?, self.number(count).filter(|&count| count > 0.0)?);
        let summed = axes.iter().fold(Size::ONE, |summed, axis| summed * &x.shape()[axis]).constant()?;
        (summed as f64 == count).then(|| x.reduce_by("ReduceMean", *axes, *keep_dims))
    }

    fn top_k(&self, result: GraphTerm<'g>) -> Option<Wire<'a>> {
        destructure!(result => Slice(window)[ArgSort { axis, descending }[x]]);
        let count = &window[*axis].len;
        let is_prefix = *window == Window::along(x.shape(), *axis, Span::new(Size::ZERO, count));
        is_prefix.then(|| self.wire(x.value).first_in_order(*axis, *descending, count))
    }
}

/// The vector that `term` lines up with the channels of `x`.
fn per_channel<'g>(term: GraphTerm<'g>, x: GraphTerm<'g>) -> Option<GraphTerm<'g>> {
    let (shape, whole) = (term.shape(), x.shape());
    let vector = if let Some((Op::Reshape(_), vector)) = term.source() { vector } else { term };
    let (channels, ones) = shape.get((shape.len() + 1).checked_sub(whole.len())?..)?.split_first()?;
    let fits = whole.get(1) == Some(channels) && ones.iter().all(|len| *len == Size::ONE);
    (fits && vector.shape()[..] == whole[1..2] && shape.len() <= whole.len()).then_some(vector)
}
