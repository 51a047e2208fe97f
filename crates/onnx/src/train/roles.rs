//! Which of a file's float tensors are weights. A file does not say, so this goes by how each is used, and by its values.

use std::collections::{HashMap, HashSet};

use pelton_ir::Result;
use pelton_tensor::Tensor;

use super::contents::{self, Usage};
use crate::graph::{Constant, Id, Model, Node};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Parameter,
    /// A running mean or variance.
    Statistic,
    Scalar,
    Mask,
    /// Worked out by a formula, as sinusoidal positions are.
    Table,
    /// It configures an operator, or prepares the input.
    Setting,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Parameter => "parameter",
            Self::Statistic => "running statistic",
            Self::Scalar => "scalar",
            Self::Mask => "mask",
            Self::Table => "computed table",
            Self::Setting => "setting",
        }
    }
}

/// What a node does with one of its inputs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    /// The matrix of a product, or the filters of a convolution.
    Factor,
    /// Another of a layer's weights.
    Weight,
    Statistic,
    Setting,
    /// The angle of a sine or a cosine.
    Angle,
    /// Its elements go on to the node's readers.
    Passes,
    Arithmetic,
}

/// Whether an attention operator adds this input to its scores.
fn is_score_bias(op: &str, input: usize) -> bool {
    matches!((op, input), ("Attention", 3 | 5) | ("MultiHeadAttention", 5) | ("GroupQueryAttention", 10))
}

/// Whether a node hands all of its first input on, as the same matrix or its transpose.
pub(super) fn keeps_whole(op: &str) -> bool {
    matches!(op, "Identity" | "Transpose" | "Cast" | "QuantizeLinear" | "DequantizeLinear" | "FakeQuant")
}

fn use_of(op: &str, input: usize) -> Use {
    match (op, input) {
        ("MatMul" | "Gemm" | "FusedMatMul" | "FusedGemm" | "Einsum", 0 | 1)
        | ("Conv" | "ConvTranspose" | "DeformConv" | "FusedConv" | "Attention", 1) => Use::Factor,
        ("BatchNormalization", 3 | 4) => Use::Statistic,
        ("Gemm" | "FusedGemm" | "Conv" | "FusedConv" | "ConvTranspose" | "PRelu" | "CausalConvWithState", 1 | 2)
        | ("DeformConv" | "GroupedMatMul", 1 | 3)
        | ("LSTM" | "GRU" | "RNN", 1..=3 | 7)
        | ("EmbedLayerNormalization", 2..=6)
        | ("MultiHeadAttention" | "DynamicQuantizeLSTM", 3)
        | ("MatMulNBits", 5)
        | ("DynamicQuantizeMatMul", 4)
        | ("MatMulIntegerToFloat", 6)
        | ("GroupQueryAttention", 11)
        | ("Attention" | "QAttention", 2)
        | ("BiasGelu" | "FastGelu", 1) => Use::Weight,
        ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", 1)
        | ("MultiHeadAttention" | "GroupQueryAttention", 1 | 2)
        | ("FusedConv", 3) => Use::Arithmetic,
        _ if is_score_bias(op, input) => Use::Arithmetic,
        (_, 1..) if op.ends_with("Normalization") => Use::Weight,
        ("Sin" | "Cos", _) => Use::Angle,
        ("Concat" | "Identity" | "SequenceConstruct", _) | ("Where", 1 | 2) => Use::Passes,
        (
            "QuantizeLinear" | "DequantizeLinear" | "FakeQuant" | "Cast" | "CastLike" | "Expand" | "Flatten" | "Gather"
            | "GatherElements" | "GatherND" | "Pad" | "Reshape" | "Resize" | "Slice" | "Split" | "Squeeze" | "Tile"
            | "Transpose" | "Unsqueeze",
            0,
        ) => Use::Passes,
        (
            "Add" | "Sub" | "Mul" | "Div" | "Sum" | "Mean" | "Max" | "Min" | "Einsum" | "Loop" | "Scan" | "GridSample",
            _,
        )
        | ("LSTM" | "GRU" | "RNN", 5 | 6)
        | ("ScatterND" | "ScatterElements", 2) => Use::Arithmetic,
        // An input of these operators is no weight, since they compare, search, count, round, or read only a shape.
        ("Equal" | "Less" | "Greater" | "LessOrEqual" | "GreaterOrEqual" | "IsNaN" | "IsInf", _)
        | ("ArgMax" | "ArgMin" | "NonZero" | "NonMaxSuppression" | "OneHot" | "Range", _)
        | ("Floor" | "Ceil" | "Round" | "Sign" | "DynamicQuantizeLinear", _)
        | ("Shape" | "Size" | "RandomNormalLike" | "RandomUniformLike", _) => Use::Setting,
        (_, 1..) => Use::Setting,
        (_, 0) => Use::Arithmetic,
    }
}

/// An index of the nodes that read each value.
pub(super) struct Readers<'a> {
    of: HashMap<Id, Vec<(&'a Node, usize)>>,
    /// The values that a learned weight may have had a part in.
    follow_weights: HashSet<Id>,
    products: HashSet<Id>,
    /// Sums of quantized integers, and the scales that go with them.
    quantized: HashSet<Id>,
}

/// A node that a constant reaches, with nothing but movement between.
#[derive(Clone, Copy)]
pub(super) struct Reached<'a> {
    pub node: &'a Node,
    pub input: usize,
    pub how: Use,
    /// Whether it got there whole, and not as rows that were looked up.
    pub is_whole: bool,
}

impl<'a> Readers<'a> {
    pub fn new(model: &'a Model) -> Self {
        let (mut of, mut follow_weights, mut products) = (HashMap::<_, Vec<_>>::new(), HashSet::new(), HashSet::new());
        let mut quantized = HashSet::new();
        let large: HashSet<_> =
            model.constants.iter().filter(|constant| !is_tiny(constant)).map(|constant| constant.id).collect();
        model.body.for_each_node(&mut |node| {
            let inputs = || node.inputs.iter().enumerate().filter_map(|(input, id)| Some((input, (*id)?)));
            inputs().for_each(|(input, id)| of.entry(id).or_default().push((node, input)));
            let is_weighted = |(input, id)| {
                follow_weights.contains(&id) || large.contains(&id) || use_of(&node.op, input) == Use::Factor
            };
            if !node.bodies.is_empty() || inputs().any(is_weighted) {
                follow_weights.extend(node.outputs.iter().flatten());
            }
            products.extend(node.outputs.iter().flatten().filter(|_| use_of(&node.op, 1) == Use::Factor));
            let converts_sums = node.op == "Cast" && inputs().any(|(_, id)| quantized.contains(&id));
            if converts_sums || matches!(&*node.op, "DynamicQuantizeLinear" | "MatMulInteger" | "ConvInteger") {
                quantized.extend(node.outputs.iter().flatten());
            }
        });
        Self { of, follow_weights, products, quantized }
    }

    pub fn reached(&self, start: Id) -> Vec<Reached<'a>> {
        /// A weight's own layer is never far.
        const MOST_VISITED: usize = 4096;
        let (mut found, mut pending, mut seen) = (Vec::new(), vec![(start, true)], HashSet::new());
        while let Some((id, is_whole)) = pending.pop().filter(|_| found.len() < MOST_VISITED) {
            for &(node, input) in self.of.get(&id).into_iter().flatten() {
                let how = use_of(&node.op, input);
                found.push(Reached { node, input, how, is_whole });
                let outputs =
                    node.outputs.iter().flatten().filter(|&&output| how == Use::Passes && seen.insert(output));
                pending.extend(outputs.map(|&output| (output, is_whole && keeps_whole(&node.op))));
            }
        }
        found
    }

    /// Whether all that this node gives is used in one way.
    fn feeds_only(&self, node: &Node, holds: impl Fn(&Reached<'_>) -> bool) -> bool {
        let reached = node.outputs.iter().flatten().flat_map(|&output| self.reached(output));
        let ends: Vec<_> = reached.filter(|reached| reached.how != Use::Passes).collect();
        !ends.is_empty() && ends.iter().all(holds)
    }

    pub fn role(&self, constant: &Constant, x: &Tensor) -> Result<Role> {
        let reached = self.reached(constant.id);
        let ends: Vec<_> = reached.iter().filter(|reached| reached.how != Use::Passes).collect();
        let has = |how| ends.iter().any(|end| end.how == how);
        let count = x.ty().known_elements();
        // The bias of a layer with one output is no mere scalar.
        let is_bias = x.rank() == 1 && constant.is_initializer && ends.iter().any(|end| self.adds_to_product(end));
        let gives_angles =
            |end: &Reached<'_>| end.how == Use::Angle || self.feeds_only(end.node, |next| next.how == Use::Angle);
        let all = |holds: &dyn Fn(&Reached<'_>) -> bool| !ends.is_empty() && ends.iter().all(|end| holds(end));
        let usage = Usage { has_weights_name: has_weights_name(constant), is_factor: has(Use::Factor) };
        let is_stand_in = |end: &Reached<'_>| match (&*end.node.op, end.input) {
            ("LSTM" | "GRU" | "RNN", 5 | 6) | ("Loop" | "Scan" | "InstanceNormalization", _) => !usage.has_weights_name,
            _ => false,
        };
        let is_filler = reached.iter().any(|step| matches!(&*step.node.op, "Expand" | "Tile" | "Where"));
        Ok(match () {
            () if has(Use::Statistic) => Role::Statistic,
            () if count <= 1 && is_filler => Role::Scalar,
            () if all(&|end| is_stand_in(end) || self.normalizes_groups(end)) && contents::is_neutral(x)? => {
                Role::Setting
            }
            () if has(Use::Weight) || (count == 1 && is_bias) => Role::Parameter,
            () if count <= 1 && !has(Use::Factor) => Role::Scalar,
            () if all(&|end| end.how == Use::Setting || self.dequantizes(end)) => Role::Setting,
            () if all(&gives_angles) && contents::is_progression(x)? => Role::Table,
            () if is_tiny(constant) && all(&|end| self.normalizes_input(end)) => Role::Setting,
            () => contents::role(x, usage)?,
        })
    }

    fn adds_to_product(&self, end: &Reached<'_>) -> bool {
        let is_product = |&id: &Id| self.products.contains(&id);
        end.node.op == "Add" && end.node.inputs.iter().flatten().any(is_product)
    }

    fn dequantizes(&self, end: &Reached<'_>) -> bool {
        end.node.op == "Mul" && end.node.inputs.iter().flatten().any(|id| self.quantized.contains(id))
    }

    /// Exporters write a group normalization as that of instances, without weights, between two reshapes.
    fn normalizes_groups(&self, end: &Reached<'_>) -> bool {
        let mut readers =
            end.node.outputs.iter().flatten().filter_map(|output| self.of.get(output)).flatten().peekable();
        end.node.op == "InstanceNormalization"
            && readers.peek().is_some()
            && readers.all(|(node, _)| node.op == "Reshape")
    }

    /// Whether the node shifts or scales the model's input before any layer, as by the statistics of an image's colours.
    fn normalizes_input(&self, end: &Reached<'_>) -> bool {
        let is_raw = !end.node.outputs.iter().flatten().any(|output| self.follow_weights.contains(output));
        is_raw && matches!(&*end.node.op, "Sub" | "Div") && end.input == 1
    }
}

/// Exporters name what they have worked out themselves by a number or a node, such as `val_12` or `onnx::Add_7`.
fn has_weights_name(Constant { name, is_initializer, .. }: &Constant) -> bool {
    let name = name.to_lowercase();
    let is_made_up = name.starts_with(|c: char| c.is_ascii_digit()) && !name.contains('.')
        || ["val_", "onnx::", "const", "zeros", "ones", "new_zeros", "full", "expand", "_v_", "/"]
            .iter()
            .any(|start| name.starts_with(start));
    *is_initializer && !is_made_up && !name.contains("mask")
}

/// Whether the constant has no more elements than an image has channels.
fn is_tiny(constant: &Constant) -> bool {
    constant.value.shape().is_ok_and(|shape| shape.element_count().surely_at_most(&4usize.into()))
}
