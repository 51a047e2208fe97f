//! Runs of primitives for which ONNX has one operator. Each is found from its last node, whose result it replaces.

use pelton_ir::BinaryOp::{Add, Div, Max, Min, Mul, Sub};
use pelton_ir::CompareOp::{Ge, Gt, Le};
use pelton_ir::{DType, NodeKind, Op, Reduction, Scalar, Size, Span, UnaryOp, ValueId, Window};

use super::builder::Attribute;
use super::walk::Walk;
use super::windows;
use super::wire::Wire;

impl<'a> Walk<'a, '_> {
    pub fn pattern(&self, result: ValueId) -> Option<Wire<'a>> {
        let patterns = [Self::biased_conv, Self::batch_norm, Self::clip, Self::leaky_relu, Self::mean, Self::top_k];
        patterns.iter().find_map(|pattern| pattern(self, result))
    }

    fn origin(&self, value: ValueId) -> Option<(&Op, &[ValueId])> {
        let node = &self.graph.nodes()[self.uses.producer(value)?];
        if let NodeKind::Op(op) = &node.kind { Some((op, &node.inputs)) } else { None }
    }

    fn operands<const N: usize>(&self, value: ValueId, op: Op) -> Option<[ValueId; N]> {
        self.origin(value).filter(|(own, _)| **own == op)?.1.try_into().ok()
    }

    fn number(&self, value: ValueId) -> Option<f64> {
        match self.wire(value).facts().fill.filter(|_| self.wire(value).rank() == 0)? {
            Scalar::Int(number) => Some(number as f64),
            Scalar::Float(number) => Some(number),
            _ => None,
        }
    }

    /// The vector that `value` lines up with the channels of `x`.
    fn per_channel(&self, value: ValueId, x: ValueId) -> Option<ValueId> {
        let (shape, whole) = (self.wire(value).shape(), self.wire(x).shape());
        let vector = if let Some((Op::Reshape(_), &[vector])) = self.origin(value) { vector } else { value };
        let (channels, ones) = shape.get((shape.len() + 1).checked_sub(whole.len())?..)?.split_first()?;
        let fits = whole.get(1) == Some(channels) && ones.iter().all(|len| *len == Size::ONE);
        (fits && self.wire(vector).shape()[..] == whole[1..2] && shape.len() <= whole.len()).then_some(vector)
    }

    fn biased_conv(&self, result: ValueId) -> Option<Wire<'a>> {
        let [product, addend] = self.operands(result, Op::Binary(Add))?;
        let (op, &[x, weight]) = self.origin(product).filter(|_| self.uses.count(product) == 1)? else { return None };
        let operands = [x, weight, self.per_channel(addend, product)?].map(|value| self.wire(value));
        match op {
            Op::Conv(conv) => Some(windows::conv(&operands, conv, &self.wire(product).shape())),
            Op::ConvTranspose { conv, .. } => {
                Some(windows::conv_transpose(&operands, conv, &self.wire(product).shape()))
            }
            _ => None,
        }
    }

    /// `x * factor + (bias - mean * factor)`. Without the operator, a loader would take the statistics for weights.
    fn batch_norm(&self, result: ValueId) -> Option<Wire<'a>> {
        let [scaled, shift] = self.operands(result, Op::Binary(Add))?;
        let [x, factor] = self.operands(scaled, Op::Binary(Mul))?;
        let (factor, shift) = (self.per_channel(factor, x)?, self.per_channel(shift, x)?);
        let (weight, variance, eps) = self.batch_norm_factor(factor)?;
        let (bias, product) = self.operands(shift, Op::Binary(Sub)).map_or((None, shift), |[a, b]| (Some(a), b));
        let [mean, _] = self.operands(product, Op::Binary(Mul)).filter(|[_, same]| *same == factor)?;
        let [mean] = if bias.is_some() { [mean] } else { self.operands(mean, Op::Unary(UnaryOp::Neg))? };

        let (x, ty) = (self.wire(x), self.wire(factor).ty());
        let or =
            |value: Option<_>, default: i64| value.map_or_else(|| x.builder.full(default, &ty), |it| self.wire(it));
        let parameters = [or(weight, 1), or(bias, 0), self.wire(mean), self.wire(variance)];
        let fits = parameters.iter().all(|parameter| parameter.ty() == ty) && x.dtype() == DType::F32;
        fits.then(|| x.apply("BatchNormalization", &parameters, vec![("epsilon", Attribute::Float(eps))], x.shape()))
    }

    /// The weight, the variance and epsilon in `weight / sqrt(variance + eps)` or `1 / sqrt(variance + eps) * weight`.
    fn batch_norm_factor(&self, factor: ValueId) -> Option<(Option<ValueId>, ValueId, f64)> {
        let (quotient, outer) = self.operands(factor, Op::Binary(Mul)).map_or((factor, None), |[a, b]| (a, Some(b)));
        let [numerator, deviation] = self.operands(quotient, Op::Binary(Div))?;
        let inner = Some(numerator).filter(|&numerator| self.number(numerator) != Some(1.0));
        let [sum] = self.operands(deviation, Op::Unary(UnaryOp::Sqrt))?;
        let [variance, eps] = self.operands(sum, Op::Binary(Add))?;
        outer.and(inner).is_none().then_some((outer.or(inner), variance, self.number(eps)?))
    }

    fn clip(&self, result: ValueId) -> Option<Wire<'a>> {
        let (x, low, high) = self.clamp(result).or_else(|| self.hardtanh(result))?;
        let x = Some(self.wire(x)).filter(|x| x.dtype() == DType::F32 && low <= high)?;
        Some(x.apply("Clip", &[x.number(low), x.number(high)], Vec::new(), x.shape()))
    }

    /// `minimum(maximum(x, low), high)`
    fn clamp(&self, result: ValueId) -> Option<(ValueId, f64, f64)> {
        let [raised, high] = self.operands(result, Op::Binary(Min))?;
        let [x, low] = self.operands(raised, Op::Binary(Max))?;
        Some((x, self.number(low)?, self.number(high)?))
    }

    /// `where(x <= low, low, where(x >= high, high, x))`
    fn hardtanh(&self, result: ValueId) -> Option<(ValueId, f64, f64)> {
        let bound = |choice: ValueId, op| {
            let [condition, limit, rest] = self.operands(choice, Op::Select)?;
            let [x, compared] = self.operands(condition, Op::Compare(op))?;
            Some((x, self.number(limit).filter(|&limit| self.number(compared) == Some(limit))?, rest))
        };
        let (x, low, capped) = bound(result, Le)?;
        let (same, high, rest) = bound(capped, Ge)?;
        (same == x && rest == x).then_some((x, low, high))
    }

    /// `where(x > 0, x, x * slope)`
    fn leaky_relu(&self, result: ValueId) -> Option<Wire<'a>> {
        let [condition, x, scaled] = self.operands(result, Op::Select)?;
        let [_, zero] = self.operands(condition, Op::Compare(Gt)).filter(|[same, _]| *same == x)?;
        let [_, slope] = self.operands(scaled, Op::Binary(Mul)).filter(|[same, _]| *same == x)?;
        let x = Some(self.wire(x)).filter(|x| x.dtype() == DType::F32 && self.number(zero) == Some(0.0))?;
        Some(x.apply("LeakyRelu", &[], vec![("alpha", Attribute::Float(self.number(slope)?))], x.shape()))
    }

    /// Of a known count, since runtimes disagree on the mean of nothing.
    fn mean(&self, result: ValueId) -> Option<Wire<'a>> {
        let [sum, count] = self.operands(result, Op::Binary(Div))?;
        let (&Op::Reduce { reduction: Reduction::Sum, axes, keep_dims }, &[x]) = self.origin(sum)? else { return None };
        let (x, count) = (self.wire(x), self.number(count).filter(|&count| count > 0.0)?);
        let summed = axes.iter().fold(Size::ONE, |summed, axis| summed * &x.shape()[axis]).constant()?;
        (summed as f64 == count && x.dtype() == DType::F32).then(|| x.reduce_by("ReduceMean", axes, keep_dims))
    }

    fn top_k(&self, result: ValueId) -> Option<Wire<'a>> {
        let (Op::Slice(window), &[order]) = self.origin(result)? else { return None };
        let (&Op::ArgSort { axis, descending }, &[x]) = self.origin(order)? else { return None };
        let (x, count) = (self.wire(x), &window[axis].len);
        let is_prefix = *window == Window::along(&x.shape(), axis, Span::new(Size::ZERO, count));
        is_prefix.then(|| x.first_in_order(axis, descending, count))
    }
}
