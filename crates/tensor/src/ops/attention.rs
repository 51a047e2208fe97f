//! Scaled dot-product attention on `(..., length, width)`.

use pelton_ir::{Composite, DType, Result, Shape, Size, TensorType, ensure, sharers};

use super::product::factors;
use crate::dispatch::{apply, replay};
use crate::{Tensor, random, trace};

/// What is done to the scores. Its tensor broadcasts to them.
#[derive(Clone)]
pub enum Mask {
    Added(Tensor),
    /// `where(visible, score, fill)`, so a hidden score has no bearing, even if it is NaN.
    Selecting {
        visible: Tensor,
        fill: f64,
    },
}

/// A bool mask is true where a query may look, and any other is added.
impl From<Tensor> for Mask {
    fn from(mask: Tensor) -> Self {
        match mask.dtype() {
            DType::Bool => Self::Selecting { visible: mask, fill: f64::NEG_INFINITY },
            _ => Self::Added(mask),
        }
    }
}

#[derive(Default)]
pub struct Attention {
    /// They apply in this order. None is ever broadcast in memory to meet another.
    pub masks: Vec<Mask>,
    /// By default, one over the square root of the width.
    pub scale: Option<f64>,
    /// Whether query `i` sees only the keys `0..=i`.
    pub causal: bool,
    /// The probability that a weight is dropped.
    pub dropout: f64,
    /// For operands of four axes: the first key that each query sees, and the one after its last. They are int64, and
    /// broadcast to `(batch, 1, queries, 1)`.
    pub band: Option<[Tensor; 2]>,
    /// Whether operands of four axes may have fewer heads of keys, each of which then serves a run of the query's.
    pub shares_heads: bool,
    /// If it is positive, each score becomes `softcap * tanh(score / softcap)`. The gradient then holds all the scores.
    pub softcap: f64,
}

/// The factor of the scores, which by default is one over the square root of the queries' width.
pub fn attention_scale(given: Option<f64>, width: &Size) -> Result<f64> {
    given.map_or_else(|| trace::specialize(width).map(|width| (width.max(1) as f64).powf(-0.5)), Ok)
}

impl Attention {
    /// The operands are the query, the key and the value.
    pub fn apply(&self, operands: [&Tensor; 3]) -> Result<Tensor> {
        self.with_log_sum_exp(operands).map(|[result, _]| result)
    }

    /// Also gives the log-sum-exp of each query's scores, in a shape of its own.
    pub(crate) fn with_log_sum_exp(&self, operands: [&Tensor; 3]) -> Result<[Tensor; 2]> {
        let (&Self { causal, dropout, .. }, [query, key, value]) = (self, operands.map(Tensor::shape));
        ensure!(
            operands.iter().all(|operand| operand.rank() >= 2),
            Value,
            "attention: query {query}, key {key} and value {value} must each be (..., length, width)"
        );
        ensure!((0.0..=1.0).contains(&dropout), Value, "attention: dropout must be between 0 and 1, not {dropout}");
        let is_grouped = self.shares_heads && sharers(query, key).is_some();
        let leading = |shape: &Shape| match is_grouped {
            true => Shape::from([&shape[0], &query[1]]),
            false => Shape::from(&shape[..shape.len() - 2]),
        };
        let batch = [key, value].into_iter().try_fold(leading(query), |batch, shape| batch.broadcast(&leading(shape)));
        let batch = Batch(batch.map_err(|error| error.within("attention: the leading axes of query, key and value"))?);

        let spread = |x: &Tensor| {
            if is_grouped { x.broadcast_to(x.shape().with(0, batch.0[0].clone())) } else { batch.spread(x) }
        };
        let mut inputs: Vec<_> = factors(operands)?.iter().map(spread).collect::<Result<_>>()?;
        let (dtype, device) = (inputs[0].dtype(), inputs[0].device().clone());
        let number = |value: f64| Tensor::full(TensorType::scalar(dtype.widened()), value);
        for mask in &self.masks {
            match mask {
                Mask::Added(addend) => inputs.push(batch.arrange_mask(&in_dtype_of_scores(addend, dtype)?)?),
                Mask::Selecting { visible, fill } => inputs.extend([batch.arrange_mask(visible)?, number(*fill)?]),
            }
        }
        inputs.extend(self.band.iter().flatten().cloned());
        if dropout > 0.0 {
            inputs.extend([random::advance(random::stream()?)?.to_device(&device)?, number(1.0 - dropout)?]);
        }
        let scale = attention_scale(self.scale, &query[query.len() - 1])?;
        let composite = match self.softcap > 0.0 {
            true => Composite::CappedAttention { scale, causal, softcap: self.softcap },
            false => Composite::Attention { scale, causal },
        };
        let inputs: Vec<_> = inputs.iter().collect();
        // An exported file has no random state, so its backward pass could not draw the same weights again.
        let results = if dropout > 0.0 && trace::is_active() && !trace::recognizes_attention() {
            replay(&composite.decompose(&inputs.iter().map(|input| input.ty()).collect::<Vec<_>>())?, &inputs)?
        } else {
            apply(&composite.into(), &inputs)?
        };
        Ok([results[0].reshape(batch.of_matrices(&results[0]))?, results[1].clone()])
    }
}

/// Scores are widened, so a wide mask is not rounded to half precision, where -1e9 would be an infinity.
fn in_dtype_of_scores(addend: &Tensor, query: DType) -> Result<Tensor> {
    let given = addend.dtype();
    ensure!(given.is_float(), DType, "attention: the mask must be bool or a float, not {given}");
    addend.astype(if given == query { query } else { query.widened() })
}

/// The leading axes, which the composite takes as two: the last one counts the heads, and the others are merged.
struct Batch(Shape);

impl Batch {
    fn of_matrices(&self, like: &Tensor) -> Shape {
        self.0.iter().chain(&like.shape()[like.rank() - 2..]).collect()
    }

    /// The axes that are merged.
    fn outer(&self) -> &[Size] {
        &self.0[..self.0.len().saturating_sub(1)]
    }

    /// In four axes. Merging may copy, so the heads are not broadcast before it, nor the rest without need.
    fn arrange(&self, x: &Tensor) -> Result<Tensor> {
        if self.0.len() <= 2 {
            return x.with_rank(4);
        }
        let (x, merged) = (x.with_rank(self.0.len() + 2)?, 0..self.outer().len());
        let is_shared = x.shape()[merged.clone()].iter().all(|size| *size == Size::ONE);
        let x = if is_shared { x } else { x.broadcast_to(x.shape().spliced(merged.clone(), self.outer()))? };
        x.merge_axes(merged)
    }

    fn arrange_mask(&self, mask: &Tensor) -> Result<Tensor> {
        let mask = mask.with_rank(2)?;
        let fits = mask.shape().check_broadcasts_to(&self.of_matrices(&mask));
        fits.map_err(|error| error.within("attention: the mask")).and_then(|()| self.arrange(&mask))
    }

    /// In four axes, with a matrix for each head of each item.
    fn spread(&self, x: &Tensor) -> Result<Tensor> {
        let (x, heads) = (self.arrange(x)?, self.0.last().cloned().unwrap_or(Size::ONE));
        x.broadcast_to(x.shape().spliced(0..2, &[Shape::product(self.outer()), heads]))
    }
}
