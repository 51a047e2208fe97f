//! Half precision. No operator needs to mind it, since the walk widens its inputs to float32 and rounds its results.
//!
//! What the file declares as float16 is not rounded between nodes, but only where it leaves a graph, as on ONNX
//! Runtime's CPU provider. Files that were converted from float32 rely on that: a written-out norm overflows otherwise.
//! So such a value is held as either float16 or float32. Any other result in half precision is rounded by its node:
//! bfloat16, which has the range of float32, and what autocast or the conversion of a module has brought about.

use std::collections::HashSet;

use pelton_ir::{DType, Result, bail};
use pelton_tensor::{Tensor, trace};

use super::types::Types;
use super::{Body, Id, Model, Node};
use crate::ops;
use crate::value::{Element, Value};

const FLOAT16: Option<Element> = Some(Element::Plain(DType::F16));
/// The widening of a weight with more elements is left to the program, which then holds no second copy of it.
const MOST_FOLDED: usize = 1 << 18;

/// How an operator wants an input that is in half precision.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Need {
    /// In float32, since it takes several steps.
    Wide,
    /// The same, and folded however large it is, since the operator derives the weights that it uses from it.
    WideOnce,
    /// It is one kernel, which rounds once. So the input is widened only for a result that is not to be rounded.
    WideUnlessRounded,
    /// As it comes. The operator only moves it, or widens no more of a table or a weight than it must.
    Either,
    /// In the file's type, since the operator looks at that type or hands the value to a subgraph.
    Declared,
}

impl Need {
    pub fn of(op: &str, input: usize) -> Self {
        match (op, input) {
            ("MatMul" | "Gemm" | "FusedMatMul" | "FusedGemm" | "GroupedMatMul", 1)
            | ("RotaryEmbedding", 1..)
            | ("GroupQueryAttention", 3 | 4 | 7 | 8)
            | ("EmbedLayerNormalization", 2..=4)
            | ("GatherBlockQuantized" | "MatMulBnb4" | "MatMulNBits", 2)
            | ("Cast" | "CastLike", 0)
            | (
                "CenterCropPad" | "Compress" | "Concat" | "ConcatFromSequence" | "Crop" | "DepthToSpace"
                | "DynamicSlice" | "Expand" | "Flatten" | "Gather" | "GatherElements" | "GatherND" | "Identity"
                | "OneHot" | "Optional" | "OptionalGetElement" | "OptionalHasElement" | "Pad" | "Reshape"
                | "ReverseSequence" | "SequenceAt" | "SequenceConstruct" | "SequenceErase" | "SequenceInsert"
                | "SequenceLength" | "Shape" | "Size" | "Slice" | "SpaceToDepth" | "Split" | "SplitToSequence"
                | "Squeeze" | "TensorScatter" | "Tile" | "Transpose" | "Trilu" | "Unsqueeze",
                _,
            ) => Self::Either,
            (
                "BitCast" | "CastLike" | "DequantizeLinear" | "IsInf" | "Loop" | "QuantizeLinear" | "RandomNormalLike"
                | "RandomUniformLike" | "Range" | "Scan" | "SequenceMap" | "Unique",
                _,
            ) => Self::Declared,
            (
                "Add" | "Div" | "Erf" | "Gelu" | "LogSoftmax" | "MatMul" | "Mul" | "Relu" | "Sigmoid" | "Softmax"
                | "Sqrt" | "Sub" | "Tanh" | "Where",
                _,
            ) => Self::WideUnlessRounded,
            ("GRU" | "LSTM" | "MatMulBnb4" | "MatMulNBits" | "RNN", 1..) => Self::WideOnce,
            _ => Self::Wide,
        }
    }
}

/// Lets a cast to float16 give float32 where an operator would widen its result again. One that another cast reads
/// still rounds, since that is how a file asks for the rounding itself.
pub(super) fn defer_casts(body: &mut Body, types: &Types) {
    let (mut widened, mut recast) = (HashSet::new(), HashSet::new());
    for node in body.nodes.iter_mut().rev() {
        node.bodies.iter_mut().for_each(|body| defer_casts(body, types));
        let is_cast = matches!(&*node.op, "Cast" | "CastLike");
        if is_cast
            && let [Some(result)] = node.outputs[..]
            && types[result] == FLOAT16
            && widened.contains(&result)
            && !recast.contains(&result)
        {
            node.lowering = node.lowering.take().map(|_| ops::cast_to_float32());
        }
        recast.extend(node.inputs.first().copied().flatten().filter(|_| is_cast));
        let needs = node.inputs.iter().zip(&node.needs);
        widened.extend(needs.filter_map(|(id, need)| id.filter(|_| !matches!(need, Need::Either | Need::Declared))));
    }
}

/// The rules for one walk.
#[derive(Clone, Copy)]
pub(super) struct Precision<'a> {
    types: &'a Types,
    /// False once a module's float16 weights have been converted to another dtype, which then rules.
    has_float16: bool,
}

/// For a type of the file, the half precision that a node's results of that type are rounded to.
pub(super) type Roundings = Vec<(Option<Element>, DType)>;

impl<'a> Precision<'a> {
    /// `constants` go with those of the model.
    pub fn new(model: &'a Model, constants: &[Value]) -> Self {
        let mut pairs = model.constants.iter().zip(constants);
        let is_converted = pairs.any(|(own, now)| model.types[own.id] == FLOAT16 && now.element().ok() != FLOAT16);
        Self { types: &model.types, has_float16: !is_converted }
    }

    fn may_stay_wide(self, id: Id) -> bool {
        self.has_float16 && self.types[id] == FLOAT16
    }

    /// The value in the file's type, as it leaves a graph.
    pub fn declared(self, id: Id, value: Value) -> Result<Value> {
        if self.may_stay_wide(id) { value.map_tensors(&mut |x| with_floats_as(x, DType::F16)) } else { Ok(value) }
    }

    /// Makes the inputs what the node's operator needs.
    pub fn prepare(self, node: &Node, inputs: &mut [Option<Value>]) -> Result<Roundings> {
        let given = || node.inputs.iter().zip(&*inputs).filter_map(|(id, value)| id.zip(value.as_ref()));
        let mut roundings = Roundings::new();
        for (id, dtype) in given().filter_map(|(id, value)| Some((id, half_dtype(value)?))) {
            // Beside a wider input of the same type in the file, the result is that wide too.
            let is_rounded = || {
                let mut alike = given().filter(|(other, _)| self.types[*other] == self.types[id]);
                alike.all(|(_, value)| float_dtype(value).is_none_or(|other| other == dtype))
            };
            if !self.may_stay_wide(id) && !roundings.contains(&(self.types[id], dtype)) && is_rounded() {
                roundings.push((self.types[id], dtype));
            }
        }
        let (is_traced, mut has_widened) =
            (given().any(|(_, x)| matches!(x, Value::Tensor(x) if x.is_traced())), false);
        for ((id, input), need) in node.inputs.iter().zip(inputs).zip(&node.needs) {
            let (Some(id), Some(value)) = (*id, input) else { continue };
            match need {
                Need::Declared => *value = self.declared(id, value.clone())?,
                Need::WideUnlessRounded if !self.may_stay_wide(id) => {}
                _ if *need == Need::Either || half_dtype(value).is_none() => {}
                _ => {
                    let is_large = value.shape()?.element_count().known().is_ok_and(|count| count > MOST_FOLDED);
                    let stays_narrow = is_traced && is_large && *need != Need::WideOnce;
                    *value = if stays_narrow { trace::folding(0, || widened(value)) } else { widened(value) }?;
                    has_widened = true;
                }
            }
        }
        Ok(if has_widened { roundings } else { Roundings::new() })
    }

    /// An operator of floats that is given integers would otherwise promote them, against the file's types.
    pub fn refuse_promotion(self, node: &Node, results: &[Value]) -> Result<()> {
        for (id, result) in node.outputs.iter().zip(results) {
            if let Some(Element::Plain(dtype)) = id.and_then(|id| self.types[id])
                && !dtype.is_float()
                && float_dtype(result).is_some()
            {
                bail!(DType, "{} needs floats, not {dtype}; add a Cast", node.op);
            }
        }
        Ok(())
    }

    pub fn round(self, node: &Node, roundings: &Roundings, results: &mut [Value]) -> Result<()> {
        for (id, result) in node.outputs.iter().zip(results) {
            let rounding = id.and_then(|id| roundings.iter().find(|(element, _)| *element == self.types[id]));
            if let (Some(&(_, dtype)), Value::Tensor(x)) = (rounding, result) {
                *x = with_floats_as(x.clone(), dtype)?;
            }
        }
        Ok(())
    }
}

fn float_dtype(value: &Value) -> Option<DType> {
    match value {
        Value::Tensor(x) | Value::Adapted { base: x, .. } => Some(x.dtype()),
        Value::Dequantized(value) => Some(value.ty().dtype),
        Value::Sparse(sparse) => Some(sparse.values.dtype()),
        _ => None,
    }
    .filter(|dtype| dtype.is_float())
}

fn half_dtype(value: &Value) -> Option<DType> {
    float_dtype(value).filter(|dtype| dtype.is_half())
}

fn with_floats_as(x: Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype().is_float() { x.astype(dtype) } else { Ok(x) }
}

fn widened(value: &Value) -> Result<Value> {
    let Value::Adapted { base, left, right } = value else { return value.map_tensors(&mut |x| x.widened()) };
    Ok(Value::Adapted { base: base.widened()?, left: left.widened()?, right: right.widened()? })
}
