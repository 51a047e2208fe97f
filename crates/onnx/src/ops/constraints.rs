//! The type constraints of the operators: which inputs must have one element type, and which type each output has.

use super::Attributes;
use super::prelude::{DType, Element};

/// What a constraint says of one input or output. For a sequence or an optional, it speaks of the tensors inside.
#[derive(Clone, Copy, PartialEq)]
pub enum Constraint {
    /// All values of a node that have the same variable have the same type.
    Variable(usize),
    Fixed(Element),
    Free,
}

/// The constraints of one node, each list with an entry for each value.
#[derive(Default)]
pub struct Constraints {
    pub inputs: Vec<Constraint>,
    pub outputs: Vec<Constraint>,
    pub body_inputs: Vec<Constraint>,
    pub body_outputs: Vec<Constraint>,
}

/// Each row has the opset from which it holds, a signature, and the operators that have that signature. An operator
/// without a row has one type for all its inputs and outputs.
///
/// A signature lists the inputs, `>`, and the outputs, and the last word of each list repeats. A capital letter is a
/// variable, `_` is free, `@name` is the type that an attribute gives, and any other word is a type. Of several words
/// with `|` between them, the first that the node has an input or an attribute for counts.
///
/// Inputs that the specification ties to one fixed type are left free, since their type has no bearing on any other.
const DEFAULT_DOMAIN: &[(i64, &str, &str)] = &[
    (1, "T > bool", "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual OptionalHasElement RegexFullMatch"),
    (1, "_ > int64", "ArgMax ArgMin NonMaxSuppression NonZero SequenceLength Shape Size"),
    (1, "T _ > T", "AffineGrid CenterCropPad Col2Im Compress CumProd CumSum DFT Expand Gather GatherElements GatherND"),
    (1, "T _ > T", "GridSample ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin"),
    (1, "T _ > T", "ReduceProd ReduceSum ReduceSumSquare Reshape Resize ReverseSequence SequenceAt SequenceErase"),
    (1, "T _ > T", "Split SplitToSequence Squeeze Tile Trilu Unsqueeze Upsample"),
    (1, "T _ > T int64", "MaxPool TopK Unique"),
    (1, "T I > T", "DynamicSlice MaxUnpool Slice"),
    (1, "T T _ > T", "RoiAlign SequenceInsert TensorScatter"),
    (1, "T _ T _ > T", "NegativeLogLikelihoodLoss Pad Scatter ScatterElements ScatterND SoftmaxCrossEntropyLoss"),
    (1, "T T T T _ T > T", "GRU LSTM RNN"),
    (1, "_ > @to", "BitCast Cast"),
    (1, "T > @dtype|T", "Bernoulli EyeLike RandomNormalLike RandomUniformLike"),
    (1, "_ > @dtype|float", "RandomNormal RandomUniform SequenceEmpty"),
    (1, "_ > @output_datatype|float", "BlackmanWindow HammingWindow HannWindow"),
    (1, "A B A B > int32", "ConvInteger MatMulInteger"),
    (1, "T T V _ T V _ > T T V T", "Attention"),
    (14, "T T T M > T M", "BatchNormalization"),
    (15, "T S S M > T M", "BatchNormalization"),
    (1, "_ T > T", "CastLike Where"),
    (1, "_ > @value|float", "ConstantOfShape"),
    (1, "Q S Q > @output_dtype|S", "DequantizeLinear"),
    (1, "_ > @output_dtype|float", "DequantizePacked"),
    (10, "T _ > T bool", "Dropout"),
    (1, "_ > uint8 float uint8", "DynamicQuantizeLinear"),
    (1, "T T _ T > T", "GroupedMatMul"),
    // ONNX Runtime had its own before the standard did, with the types of its weights apart.
    (1, "_ V > V @stash_type|float", "LayerNormalization"),
    (17, "T > T @stash_type|float", "LayerNormalization"),
    (1, "T T T S T > T S|_", "LinearAttention"),
    (1, "I I I F > @output_datatype|float", "MelWeightMatrix"),
    (1, "_ > @dtype|int32", "Multinomial"),
    (1, "_ _ T > T", "OneHot"),
    (1, "_ > @output_type|uint8", "Pack"),
    (12, "T _ > T", "Pow"),
    (1, "X _ X W _ W _ Y _ > Y", "QLinearConv"),
    (1, "A S A B S B S Y > Y", "QLinearMatMul"),
    (1, "_ _ Q > Q|@output_dtype|uint8", "QuantizeLinear"),
    (19, "T T Q > Q|@output_dtype|uint8", "QuantizeLinear"),
    (23, "_ _ Q > Q|@output_dtype|uint8", "QuantizeLinear"),
    (1, "_ V > V @stash_type|float", "RMSNormalization SimplifiedLayerNormalization"),
    (1, "T T T _ > T", "RotaryEmbedding"),
    (1, "T I T I > T", "STFT"),
    (1, "_ > string int64", "StringSplit"),
    (1, "_ > float", "TfIdfVectorizer"),
    (1, "_ > uint8", "Unpack"),
];

const MICROSOFT: &[(i64, &str, &str)] = &[
    (1, "T T T _ T T _ > T", "Attention"),
    (1, "Q S Q > S", "DequantizeLinear"),
    (1, "T Q Q T _ T T T T Q T Q > T", "DynamicQuantizeLSTM"),
    (1, "T Q T Q T > T", "DynamicQuantizeMatMul"),
    (1, "_ _ T T T T T _ > T int32 T", "EmbedLayerNormalization"),
    (1, "T > T bool", "FakeQuant"),
    (1, "Q _ T Q > T", "GatherBlockQuantized"),
    (1, "T T T C C _ _ T T _ T T _ _ T T _ > T C|T C|T T", "GroupQueryAttention"),
    (1, "T _ T > T", "MatMulBnb4"),
    (1, "A B T T A B T > T", "MatMulIntegerToFloat"),
    (1, "T _ T _ _ T > T", "MatMulNBits"),
    (1, "T T T T _ T T T _ > T T T _", "MultiHeadAttention"),
    (1, "A B T T T _ A B T > T", "QAttention"),
    (1, "_ _ Q Q Q Q Q _ T T T T T Q > T int32", "QEmbedLayerNormalization"),
    (1, "A T A B T B _ T Y > Y|float", "QGemm"),
    (1, "Q _ Q Q _ Q _ Q > Q", "QLinearAdd QLinearMul"),
    (1, "Q _ Q _ Q > Q", "QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu QLinearSigmoid QLinearSoftmax"),
    (1, "_ Q _ > Q", "QLinearConcat"),
    (1, "_ Q S Q Q S Q S Q > Q", "QLinearWhere"),
    (1, "T T Q > Q|uint8", "QuantizeLinear"),
    (1, "T _ T > T", "RotaryEmbedding"),
    (1, "T > T _ _ T", "SkipLayerNormalization SkipSimplifiedLayerNormalization"),
];

impl Constraints {
    /// Whatever is wrong with the attributes is left for the operator to report.
    pub fn of(domain: &str, op: &str, a: &Attributes<'_>) -> Self {
        if let Some(constraints) = Self::of_subgraphs(op, a) {
            return constraints;
        }
        let rows = if domain.is_empty() { DEFAULT_DOMAIN } else { MICROSOFT };
        let row = rows.iter().rfind(|(since, _, ops)| *since <= a.opset && ops.split(' ').any(|name| name == op));
        let (inputs, outputs) = row.and_then(|row| row.1.split_once(" > ")).unwrap_or(("T", "T"));
        let inputs: Vec<_> =
            words(inputs, a.input_count()).map(|word| variable(word).unwrap_or(Constraint::Free)).collect();
        let is_given =
            |wanted: &Constraint| inputs.iter().enumerate().any(|(at, own)| own == wanted && a.has_input(at));
        let output = |word: &str| match word.strip_prefix('@') {
            Some(attribute) => a.type_named_by(attribute).map(Constraint::Fixed),
            None if word == "_" => Some(Constraint::Free),
            None => variable(word)
                .filter(is_given)
                .or_else(|| Element::all().find(|element| element.onnx_name() == word).map(Constraint::Fixed)),
        };
        let outputs = words(outputs, a.output_count())
            .map(|choices| choices.split('|').find_map(output).unwrap_or(Constraint::Free))
            .collect();
        Self { inputs, outputs, ..Self::default() }
    }

    /// These operators have a variable for each value that goes into or comes out of a subgraph.
    fn of_subgraphs(op: &str, a: &Attributes<'_>) -> Option<Self> {
        use Constraint::{Fixed, Free, Variable};
        let variables = |range: std::ops::Range<usize>| range.map(Variable).collect::<Vec<_>>();
        let (counter, flag) = (Fixed(Element::Plain(DType::I64)), Fixed(Element::Plain(DType::Bool)));
        let (given, wanted) = (a.input_count(), a.output_count());
        // The outputs are the values that are carried from step to step, and then those that are collected.
        let results = |carried: usize| [variables(0..carried), variables(given..given + wanted)].concat();
        let (inputs, body_inputs, body_outputs, outputs) = match op {
            "If" => (vec![Free], Vec::new(), results(0), results(0)),
            "Loop" => {
                let state = variables(0..given.saturating_sub(2));
                let outputs = results(state.len());
                let after = |first: &[Constraint], rest: &[Constraint]| [first, rest].concat();
                (after(&[Free; 2], &state), after(&[counter, flag], &state), after(&[flag], &outputs), outputs)
            }
            "Scan" => {
                let lengths = usize::from(a.opset < 9);
                let values = variables(0..given.saturating_sub(lengths));
                let outputs = results(values.len().saturating_sub(a.peek("num_scan_inputs")?.i() as usize));
                ([vec![Free; lengths], values.clone()].concat(), values, outputs.clone(), outputs)
            }
            "SequenceMap" => (variables(0..given), variables(0..given), results(0), results(0)),
            _ => return None,
        };
        Some(Self { inputs, outputs, body_inputs, body_outputs })
    }
}

/// So many words of a list whose last word repeats.
fn words(list: &str, count: usize) -> impl Iterator<Item = &str> {
    list.split(' ').chain(list.rsplit(' ').take(1).cycle()).take(count)
}

fn variable(word: &str) -> Option<Constraint> {
    let [letter @ b'A'..=b'Z'] = word.as_bytes() else { return None };
    Some(Constraint::Variable(usize::from(*letter)))
}
