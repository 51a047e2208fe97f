//! The operands of attention, and its shape rule.

use smallvec::{SmallVec, smallvec};

use super::infer::same_float;
use crate::{DType, Outputs, Result, TensorType, bail, ensure};

/// What is done to the scores. The addend and the condition broadcast to them.
#[derive(Debug, Clone, Copy)]
pub enum Mask<T> {
    /// One operand, in the query's dtype or the widened one.
    Added(T),
    /// Two operands, a bool and a widened number: `where(visible, score, fill)`.
    Selecting { visible: T, fill: T },
}

/// Two operands. A weight is divided by `kept`, a widened number, where the float32 that `Distribution::Uniform` draws
/// for it from `state` is below that. It is multiplied by zero elsewhere.
#[derive(Debug, Clone, Copy)]
pub struct Dropout<T> {
    pub state: T,
    pub kept: T,
}

/// The optional operands of attention and of its gradient. They come last, and their dtypes tell them apart.
pub struct AttentionOptions<T> {
    /// In the order in which they apply.
    pub masks: SmallVec<[Mask<T>; 2]>,
    pub dropout: Option<Dropout<T>>,
}

impl<T: Copy> AttentionOptions<T> {
    /// An operand that fits nowhere else counts as an added mask, which the shape rule then refuses.
    pub fn parse(operands: impl IntoIterator<Item = T>, dtype_of: impl Fn(T) -> DType) -> Self {
        let (mut operands, mut options) = (operands.into_iter().peekable(), Self { masks: smallvec![], dropout: None });
        while let Some(first) = operands.next() {
            let dtype = dtype_of(first);
            match operands.next_if(|_| !dtype.is_float()) {
                Some(fill) if dtype == DType::Bool => options.masks.push(Mask::Selecting { visible: first, fill }),
                Some(kept) if operands.peek().is_none() => options.dropout = Some(Dropout { state: first, kept }),
                _ => options.masks.push(Mask::Added(first)),
            }
        }
        options
    }
}

/// The types of the result and the log-sum-exp.
pub(super) fn infer(operands: [&TensorType; 3], options: &[&TensorType]) -> Result<Outputs<TensorType>> {
    let dtype = same_float(&operands)?;
    let [query, key, value] = operands.map(|operand| &operand.shape);
    ensure!(
        operands.iter().all(|operand| operand.rank() == 4)
            && query.with(2, key[2].clone()).may_equal(key)
            && key.with(3, value[3].clone()).may_equal(value),
        Value,
        "query {query}, key {key} and value {value} must be (batch, heads, L, E), (batch, heads, S, E) and \
         (batch, heads, S, V)"
    );
    let AttentionOptions { masks, dropout } = AttentionOptions::parse(options.iter().copied(), |ty| ty.dtype);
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
