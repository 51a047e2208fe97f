//! Quantizing a float model: its weights alone, in `blocks`, or its activations too, in `calibrated`.

mod blocks;
mod calibrated;

use std::collections::{HashMap, HashSet};

use pelton_ir::{DType, Reduction, Result, ensure};
use pelton_ops::prelude::zeros;
use pelton_tensor::Tensor;
use pelton_tensor::mode::Mode;

pub use self::calibrated::Ranges;
use crate::file::proto::{AttributeProto, GraphProto, NodeProto, TensorProto};
use crate::file::{Dialect, File, tensor};
use crate::ops::{canonical_domain, opset};
use crate::value::Value;

/// A smaller weight stays as it is: it would save next to nothing, and such layers are often the most sensitive.
const LEAST_ELEMENTS: usize = 256;

/// A function that is told each weight's name before it is quantized, and the share of the work that is done.
pub type Progress<'a> = &'a dyn Fn(&str, f64) -> Result<()>;

/// The float weights of a file that nothing can replace, by name, and what is added to its graph.
struct Editor<'a> {
    weights: HashMap<String, Tensor>,
    /// Whether DequantizeLinear may have a scale for each channel.
    has_axes: bool,
    fresh: Box<dyn FnMut(&str) -> String>,
    nodes: Vec<NodeProto>,
    initializers: Vec<TensorProto>,
    /// The values that stand for each weight, by its name and by the form that a reader needs.
    made: HashMap<(String, Form), Vec<String>>,
    progress: Progress<'a>,
    /// The elements of the weights that have been started on.
    done: usize,
}

/// Each has the axis of the weight's outputs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Form {
    Blocks(usize),
    /// The second number tells apart layers whose biases call for other scales.
    Channels(usize, usize),
}

/// A node that is linear in a weight.
struct Layer {
    weight: String,
    /// The axis of the weight that goes with the layer's outputs.
    output_axis: usize,
}

impl File {
    /// The model with quantized weights. With the `ranges` of [`File::values_to_calibrate`], activations are quantized too.
    pub fn quantized(
        &self,
        bits: usize,
        block: usize,
        ranges: Option<&Ranges>,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let _mode = Mode { grad: false, autocast: None }.enter();
        ensure!(ranges.is_none() || bits == 8, Value, "a calibrated model has 8 bits, not {bits}");
        pelton_ops::quantization::check_format(bits, block)?;
        let version = opset("", &self.proto.opset_import)?;
        ensure!(
            ranges.is_none() || version >= 10,
            Unsupported,
            "its opset {version} has no QuantizeLinear; 10 is the first that has"
        );
        self.edited(Dialect::Standard, |graph, _| {
            let mut editor = Editor::new(self, graph, progress)?;
            match ranges {
                Some(ranges) => editor.calibrate(graph, ranges)?,
                None => editor.replace_layers(graph, &HashMap::new(), [bits, block])?,
            }
            editor.replace_tables(graph, [bits, block])?;
            ensure!(
                editor.done > 0,
                Value,
                "it is quantized already, or has no weight of a kind that can be: an initializer of {LEAST_ELEMENTS} numbers \
                 or more that is no input too, in float32 for a MatMul, a Gemm or (from opset 13) a Conv, or in float16 \
                 for a MatMul or a Gemm without calibration. A product's weight must be its right matrix, with no alpha, \
                 beta or transA"
            );
            graph.node.append(&mut editor.nodes);
            graph.initializer.append(&mut editor.initializers);
            crate::file::order::sort_graph(graph)?;
            graph.prune(&|_| true)
        })
    }

    /// The values whose ranges a calibrated model needs.
    pub fn values_to_calibrate(&self) -> Result<Vec<String>> {
        let mut graph = self.graph().clone();
        let activations = Editor::new(self, &mut graph, &|_, _| Ok(()))?.activations(&graph)?;
        Ok(activations.into_iter().map(|activation| activation.measured).collect::<HashSet<_>>().into_iter().collect())
    }
}

impl<'a> Editor<'a> {
    /// It first drops the nodes that no output needs.
    fn new(file: &File, graph: &mut GraphProto, progress: Progress<'a>) -> Result<Self> {
        // Before IR version 4, every initializer was an input too, and no runtime let a caller replace it.
        if file.proto.ir_version() < 4 {
            let stored: HashSet<_> = file.initializer_names().collect();
            graph.input.retain(|input| !stored.contains(input.name()));
        }
        graph.prune(&|_| true)?;
        // The name of a weight may stand for another value: one that the caller gives, or one of a subgraph.
        let mut ambiguous: HashSet<_> = graph.input.iter().map(|input| input.name()).collect();
        graph.visit(&mut |inner| ambiguous.extend(inner.names().filter(|_| !std::ptr::eq(inner, graph))));
        let weights = file.stored_initializers().filter_map(|(name, value)| match value {
            Ok(Value::Tensor(x)) if matches!(x.dtype(), DType::F32 | DType::F16) && !ambiguous.contains(name) => {
                Some((name.to_owned(), x.clone()))
            }
            _ => None,
        });
        let (has_axes, fresh) = (opset("", &file.proto.opset_import)? >= 13, Box::new(graph.fresh_names()));
        let (nodes, initializers, made) = Default::default();
        Ok(Self { weights: weights.collect(), has_axes, fresh, nodes, initializers, made, progress, done: 0 })
    }

    /// What the node does with its weight, if it is a product or a convolution. `transposes` has the weight that each
    /// transposed matrix comes from.
    fn layer(&self, node: &NodeProto, transposes: &HashMap<String, String>) -> Option<Layer> {
        let given = node.input.get(1).filter(|_| canonical_domain(node.domain()).is_empty())?;
        let (name, is_transposed) = transposes.get(given).map_or((given, false), |weight| (weight, true));
        let weight = self.weights.get(name).filter(|weight| weight.ty().known_elements() >= LEAST_ELEMENTS)?;
        let is_plain = |attribute: &AttributeProto| attribute.f.is_none_or(|factor| factor == 1.0);
        let has_outputs_first = match node.op_type() {
            "Conv" if weight.rank() > 2 => true,
            "MatMul" if weight.rank() == 2 => is_transposed,
            "Gemm"
                if weight.rank() == 2
                    && node.int("transA").unwrap_or(0) == 0
                    && node.attribute.iter().all(is_plain) =>
            {
                is_transposed != (node.int("transB").unwrap_or(0) != 0)
            }
            _ => return None,
        };
        Some(Layer { weight: name.clone(), output_axis: usize::from(!has_outputs_first) })
    }

    /// For each matrix that is a transposed weight, the name of that weight.
    fn transposes(&self, graph: &GraphProto) -> HashMap<String, String> {
        let is_matrix = |name: &String| self.weights.get(name).is_some_and(|weight| weight.rank() == 2);
        let nodes = graph.node.iter().filter(|node| node.op_type() == "Transpose" && node.reverses_two_axes());
        nodes
            .filter(|node| is_matrix(&node.input[0]))
            .map(|node| (node.output[0].clone(), node.input[0].clone()))
            .collect()
    }

    /// The values that stand for a weight in some form. `make` is called only for the first reader.
    fn once(
        &mut self,
        name: &str,
        form: Form,
        make: impl FnOnce(&mut Self, Tensor) -> Result<Vec<String>>,
    ) -> Result<Vec<String>> {
        let key = (name.to_owned(), form);
        if !self.made.contains_key(&key) {
            let total: usize = self.weights.values().map(|weight| weight.ty().known_elements()).sum();
            (self.progress)(name, (self.done as f64 / total as f64).min(1.0))?;
            let weight = self.weights[name].clone();
            self.done += weight.ty().known_elements();
            let made = make(self, weight).map_err(|error| error.within(&format!("the weight {name:?}")))?;
            self.made.insert(key.clone(), made);
        }
        Ok(self.made[&key].clone())
    }

    fn store(&mut self, name: &str, value: &Tensor) -> Result<String> {
        let name = (self.fresh)(name);
        self.initializers.push(tensor::named(&name, value)?);
        Ok(name)
    }

    /// Adds a node to the main graph, and gives the name of its result.
    fn apply(&mut self, op: &str, inputs: &[&str], attribute: Vec<AttributeProto>, name: &str) -> String {
        let name = (self.fresh)(name);
        self.nodes.push(NodeProto { attribute, name: Some(name.clone()), ..NodeProto::new(op, inputs, &name) });
        name
    }

    /// Rounds a weight to int8 with these scales. It gives the name of the dequantized weight.
    fn by_channel(
        &mut self,
        Layer { weight: name, output_axis }: &Layer,
        scales: Tensor,
        variant: usize,
    ) -> Result<String> {
        let made = self.once(name, Form::Channels(*output_axis, variant), |editor, weight| {
            let codes = weight.div(scales.along_axis(*output_axis, weight.rank())?)?.round()?.astype(DType::I8)?;
            let codes = editor.store(&format!("{name}_quantized"), &codes)?;
            let zero = editor.store(&format!("{name}_zero_point"), &zeros(DType::I8, scales.shape().clone())?)?;
            let (scales, axis) = (editor.store(&format!("{name}_scale"), &scales)?, editor.axis(*output_axis));
            Ok(vec![editor.apply("DequantizeLinear", &[&codes, &scales, &zero], axis, &format!("{name}_dequantized"))])
        })?;
        Ok(made[0].clone())
    }

    /// The scale of each output at which its largest weight becomes `levels`.
    fn channel_scales(&self, Layer { weight: name, output_axis }: &Layer, levels: i64) -> Result<Tensor> {
        let weight = &self.weights[name];
        let reduced = (0..weight.rank()).filter(|other| other != output_axis || !self.has_axes).collect();
        let largest = weight.abs()?.reduce(Reduction::Max, reduced, false)?;
        let is_finite = largest.to_vec::<f32>()?.iter().all(|x| x.is_finite());
        ensure!(is_finite, Value, "the weight {name:?} has a NaN or an infinity");
        largest.div(levels)?.maximum(f64::from(f32::MIN_POSITIVE))
    }

    fn axis(&self, axis: usize) -> Vec<AttributeProto> {
        Vec::from_iter(self.has_axes.then(|| AttributeProto::int("axis", axis as i64)))
    }
}
