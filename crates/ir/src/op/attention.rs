//! Attention: its optional operands, shape rule, cost and decomposition.

use smallvec::{SmallVec, smallvec};

use super::CompareOp::{Eq, Ge, Lt};
use super::checks::{alike, copies, match_results, per_element, same_float};
use super::sketch::Expr;
use super::{BinaryOp, Distribution, Op, UnaryOp, softmax};
use crate::{Axes, DType, Outputs, Result, Shape, Size, TensorType, bail, ensure};

/// A mask changes the scores before the softmax. Its addend or its condition broadcasts to them.
#[derive(Debug, Clone, Copy)]
pub enum Mask<T> {
    /// One operand is added. It has the query's dtype or the widened one.
    Added(T),
    /// Two operands, a bool and a widened number, give `where(visible, score, fill)`.
    Selecting { visible: T, fill: T },
}

/// Dropout takes two operands. A weight is divided by `kept`, a widened number, where the float32 that
/// `Distribution::Uniform` draws for it from `state` is below `kept`. It is multiplied by zero elsewhere.
#[derive(Debug, Clone, Copy)]
pub struct Dropout<T> {
    pub state: T,
    pub kept: T,
}

/// The optional operands of attention and of its gradient. They come last, and their dtypes tell them apart.
pub struct AttentionOptions<T> {
    /// The masks apply in this order.
    pub masks: SmallVec<[Mask<T>; 2]>,
    /// Two int64 operands that broadcast to `(batch, 1, queries, 1)`: the first key that each query sees, and the one
    /// after its last. So a band expresses lengths, an offset and a window. Keys that no query sees may hold anything.
    pub band: Option<[T; 2]>,
    pub dropout: Option<Dropout<T>>,
}

impl<T: Copy> AttentionOptions<T> {
    /// An operand that fits nowhere else counts as an added mask, which the shape rule then refuses.
    pub fn parse(operands: impl IntoIterator<Item = T>, dtype_of: impl Fn(T) -> DType) -> Self {
        let (mut operands, mut options) =
            (operands.into_iter().peekable(), Self { masks: smallvec![], band: None, dropout: None });
        while let Some(first) = operands.next() {
            let dtype = dtype_of(first);
            match operands.next_if(|_| !dtype.is_float()) {
                Some(fill) if dtype == DType::Bool => options.masks.push(Mask::Selecting { visible: first, fill }),
                Some(end) if dtype == DType::I64 && options.band.is_none() => options.band = Some([first, end]),
                Some(kept) if operands.peek().is_none() => options.dropout = Some(Dropout { state: first, kept }),
                _ => options.masks.push(Mask::Added(first)),
            }
        }
        options
    }
}

/// How many heads of the query share each head of the key, if several do. Both counts must then be known.
pub fn sharers(query: &Shape, key: &Shape) -> Option<usize> {
    let (heads, key_heads) = (query[1].known().ok()?, key[1].known().ok()?);
    (heads > key_heads && heads.is_multiple_of(key_heads)).then(|| heads / key_heads)
}

/// The types of the result and the log-sum-exp.
pub(super) fn types(operands: [&TensorType; 3], options: &[&TensorType]) -> Result<Outputs<TensorType>> {
    let dtype = same_float(&operands)?;
    let [query, key, value] = operands.map(|operand| &operand.shape);
    ensure!(
        operands.iter().all(|operand| operand.rank() == 4)
            && query.spliced(1..3, &key[1..3]).may_equal(key)
            && (query[1].may_equal(&key[1]) || sharers(query, key).is_some())
            && key.with(3, value[3].clone()).may_equal(value),
        Value,
        "query {query}, key {key} and value {value} must be (batch, heads, L, E), (batch, key heads, S, E) and \
         (batch, key heads, S, V), where the key heads divide the heads"
    );
    let AttentionOptions { masks, band, dropout } = AttentionOptions::parse(options.iter().copied(), |ty| ty.dtype);
    for bound in band.into_iter().flatten() {
        ensure!(bound.dtype == DType::I64, DType, "the bounds of a band must be int64, not {}", bound.dtype);
        let bounds = Shape::from([&query[0], &Size::ONE, &query[2], &Size::ONE]);
        bound.shape.check_broadcasts_to(&bounds).map_err(|error| error.within("the band"))?;
    }
    let is_plain = band.is_none() && sharers(query, key).is_none();
    ensure!(dropout.is_none() || is_plain, Unsupported, "dropout together with a band or with shared heads");
    let number = TensorType::scalar(dtype.widened());
    for mask in masks {
        let mask = match mask {
            Mask::Added(addend) if [dtype, number.dtype].contains(&addend.dtype) => addend,
            Mask::Added(addend) => bail!(DType, "a mask of {} cannot be added to scores of {dtype}", addend.dtype),
            Mask::Selecting { visible, fill } if *fill == number => visible,
            Mask::Selecting { fill, .. } => bail!(Value, "the fill of a bool mask must be {number}, not {fill}"),
        };
        mask.shape.check_broadcasts_to(&query.with(3, key[2].clone())).map_err(|error| error.within("the mask"))?;
    }
    if let Some(Dropout { state, kept }) = dropout {
        let fits = *state == TensorType::new(DType::U64, [2usize]) && *kept == number;
        ensure!(fits, Value, "dropout needs a random state of two uint64 and {number}, not {state} and {kept}");
    }
    Ok(smallvec![TensorType::new(dtype, query.with(3, value[3].clone())), TensorType::new(number.dtype, &query[..3])])
}

pub(super) fn grad_types(
    grad: &TensorType,
    operands: [&TensorType; 3],
    results: [&TensorType; 2],
    options: &[&TensorType],
) -> Result<Outputs<TensorType>> {
    alike(&[grad, results[0]])?;
    match_results(&types(operands, options)?, results)?;
    ensure!(sharers(&operands[0].shape, &operands[1].shape).is_none(), Value, "each head needs keys of its own");
    Ok(copies(&operands))
}

/// The cost of so many matrix products, in each of which every element of `rows` meets every key.
pub(super) fn cost(rows: &TensorType, key: &TensorType, products: usize) -> usize {
    per_element(rows, &key.shape[2..3]).saturating_mul(products)
}

/// What plugins call attention, and its gradient. Simple kernels take at most one added mask of the query's dtype.
pub(super) fn plugin_names(query: &TensorType, key: &TensorType, options: &[&TensorType]) -> [&'static str; 2] {
    if sharers(&query.shape, &key.shape).is_some() || options.iter().any(|option| option.dtype == DType::I64) {
        ["decoder_attention", "decoder_attention_grad"]
    } else if options.len() > 1 || options.iter().any(|mask| mask.dtype != query.dtype) {
        ["general_attention", "general_attention_grad"]
    } else {
        ["attention", "attention_grad"]
    }
}

/// The decomposition of attention, which holds the whole matrix of scores.
pub(super) struct Scores<'a> {
    operands: [Expr<'a>; 3],
    scale: f64,
    options: AttentionOptions<Expr<'a>>,
    weights: Expr<'a>,
    log_sum_exp: Expr<'a>,
}

impl<'a> Scores<'a> {
    pub fn new(operands: [Expr<'a>; 3], options: &[Expr<'a>], scale: f64, causal: bool) -> Self {
        Self::capped(operands, options, [scale, 0.0], causal)
    }

    /// A `softcap` of zero is none. With any other, only the forward pass is right.
    pub fn capped(
        [query, key, value]: [Expr<'a>; 3],
        options: &[Expr<'a>],
        [scale, softcap]: [f64; 2],
        causal: bool,
    ) -> Self {
        let mut options = AttentionOptions::parse(options.iter().copied(), |option| option.ty().dtype);
        let mut shared = [key, value];
        if let Some([first, end]) = options.band {
            let (keys, whole) =
                (key.iota(&key.shape()[2]), query.shape().with(1, Size::ONE).with(3, key.shape()[2].clone()));
            let visible = keys.compare(Ge, first).binary(BinaryOp::And, keys.compare(Lt, end));
            let is_seen = visible.then(Op::Broadcast(whole)).sum(Axes::one(2)).transposed();
            shared = shared.map(|x| is_seen.select(x, x.number(0.0)));
            options.masks.push(Mask::Selecting { visible, fill: query.number(f64::NEG_INFINITY) });
        }
        if let Some(sharers) = sharers(&query.shape(), &key.shape()) {
            shared = shared.map(|x| {
                let in_groups = |each: usize| x.shape().spliced(2..2, &[each.into()]);
                x.reshape(in_groups(1))
                    .then(Op::Broadcast(in_groups(sharers)))
                    .reshape(x.shape().with(1, query.shape()[1].clone()))
            });
        }
        let (operands, products) = ([query, shared[0], shared[1]], query.matmul(shared[0].transposed()) * scale);
        let capped = if softcap > 0.0 { (products / softcap).unary(UnaryOp::Tanh) * softcap } else { products };
        let mut scores = options.masks.iter().fold(capped, |scores, mask| match *mask {
            Mask::Added(addend) => scores + addend,
            Mask::Selecting { visible, fill } => visible.select(scores, fill),
        });
        if causal {
            let future = query.iota(&query.shape()[2]).unsqueeze_last().compare(Lt, key.iota(&key.shape()[2]));
            scores = scores.unless(future, f64::NEG_INFINITY);
        }
        let top = scores.max(scores.last_axis());
        let blind = top.is(Eq, f64::NEG_INFINITY);
        let powers = (scores - top.unless(blind, 0.0)).exp();
        let total = powers.sum(scores.last_axis()).unless(blind, 1.0);
        Self { operands, scale, options, weights: powers / total, log_sum_exp: top + total.unary(UnaryOp::Log) }
    }

    pub fn forward(&self) -> Vec<Expr<'a>> {
        let ([query, _, value], drop) = (self.operands, self.dropout());
        vec![drop(self.weights).matmul(value), self.log_sum_exp.reshape(&query.shape()[..3])]
    }

    pub fn backward(&self, grad: Expr<'a>) -> Vec<Expr<'a>> {
        let ([query, key, value], drop) = (self.operands, self.dropout());
        let of_masked = softmax::backward(drop(grad.matmul(value.transposed())), self.weights, false) * self.scale;
        let of_products = self.options.masks.iter().fold(of_masked, |grads, mask| match *mask {
            Mask::Added(_) => grads,
            Mask::Selecting { visible, .. } => visible.select(grads, grads.number(0.0)),
        });
        let of_value = drop(self.weights).transposed().matmul(grad);
        vec![of_products.matmul(key), of_products.transposed().matmul(query), of_value]
    }

    /// Gives a function that drops the same elements of any matrix of scores.
    fn dropout(&self) -> impl Fn(Expr<'a>) -> Expr<'a> {
        let factors = self.options.dropout.map(|Dropout { state, kept }| {
            let ty = TensorType::new(DType::F32, self.weights.shape());
            let draws = state.then(Op::Random { distribution: Distribution::Uniform, ty }).cast(kept.ty().dtype);
            draws.compare(Lt, kept).select(1.0 / kept, kept.number(0.0))
        });
        move |x| factors.map_or(x, |factors| x * factors)
    }
}
