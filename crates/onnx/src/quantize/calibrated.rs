//! Quantizes weights and activations to 8 bits, in the QDQ form: each such value is followed by a QuantizeLinear and a
//! DequantizeLinear, from which a runtime can tell which nodes may run in integers.

use std::collections::{HashMap, HashSet};

use pelton_ir::{DType, Reduction, Result, Shape, ensure, error};
use pelton_tensor::Tensor;

use super::{Editor, Layer};
use crate::file::proto::{GraphProto, NodeProto};

/// Without VNNI, the fastest instruction for bytes saturates on larger weights. ONNX Runtime uses it all the same, so a
/// file with the full range would be wrong there, on such processors.
const WEIGHT_LEVELS: i64 = 64;

/// The least and the greatest number that each value has had.
pub type Ranges = HashMap<String, [f32; 2]>;

/// A value that is to be quantized.
pub(super) struct Activation {
    name: String,
    /// The value whose range it takes. That is itself, unless it only selects among the numbers of another.
    pub measured: String,
    /// Whether all its readers get it quantized. Otherwise only products do, so that a residual path stays exact.
    is_for_all: bool,
}

impl Editor<'_> {
    fn float_layer(&self, node: &NodeProto) -> Option<Layer> {
        let is_float = |layer: &Layer| self.weights[&layer.weight].dtype() == DType::F32;
        self.layer(node, &HashMap::new()).filter(|layer| is_float(layer) && !self.weights.contains_key(&node.input[0]))
    }

    /// The inputs of all layers, and what convolutions give and hand on to one another.
    pub(super) fn activations(&mut self, graph: &GraphProto) -> Result<Vec<Activation>> {
        // Runtimes look for a dequantized weight right at its layer, so a transposed one is stored as that.
        for (name, weight) in self.transposes(graph) {
            self.weights.insert(name, self.weights[&weight].transposed()?);
        }
        let mut readers = HashMap::<_, Vec<_>>::new();
        graph
            .node
            .iter()
            .for_each(|node| node.input.iter().for_each(|name| readers.entry(name).or_default().push(node)));
        let (mut found, mut whole) = (Vec::new(), HashMap::<&String, &String>::new());
        for node in &graph.node {
            let is_layer = self.float_layer(node).is_some();
            let has_quantized_inputs = !node.input.is_empty() && node.input.iter().all(|name| whole.contains_key(name));
            if is_layer && !whole.contains_key(&node.input[0]) {
                found.push(Activation {
                    name: node.input[0].clone(),
                    measured: node.input[0].clone(),
                    is_for_all: false,
                });
            }
            let Some(mut result) = node.output.first() else { continue };
            let measured = match node.op_type() {
                "MaxPool" if has_quantized_inputs => whole[&node.input[0]],
                "Add" | "AveragePool" | "Concat" | "GlobalAveragePool" | "Mul" | "Sigmoid" | "Conv"
                    if is_layer || (has_quantized_inputs && node.op_type() != "Conv") =>
                {
                    // Quantizing saturates, so a runtime can drop a Relu or a Clip that comes just before.
                    if let Some([only]) = readers.get(result).map(Vec::as_slice)
                        && matches!(only.op_type(), "Relu" | "Clip")
                    {
                        result = &only.output[0];
                    }
                    result
                }
                _ => continue,
            };
            whole.insert(result, measured);
            found.push(Activation { name: result.clone(), measured: measured.clone(), is_for_all: true });
        }
        Ok(found)
    }

    pub(super) fn calibrate(&mut self, graph: &mut GraphProto, ranges: &Ranges) -> Result<()> {
        let (mut rounded, mut for_all) = (HashMap::new(), HashSet::new());
        for Activation { name, measured, is_for_all } in self.activations(graph)? {
            let &[low, high] =
                ranges.get(&measured).ok_or_else(|| error!(Value, "{measured:?} has not been measured"))?;
            ensure!(
                (high - low).is_finite(),
                Value,
                "the value {measured:?} has a NaN or an infinity on the calibration feeds"
            );
            for_all.extend(is_for_all.then(|| name.clone()));
            if !rounded.contains_key(&name) {
                rounded.insert(name.clone(), self.rounded(&name, [low.min(0.0), high.max(0.0)])?);
            }
        }
        for (position, node) in graph.node.iter_mut().enumerate() {
            if let Some(layer) = self.float_layer(node) {
                let (input, input_scale) = rounded[&node.input[0]].clone();
                let (mut scales, mut variant) = (self.channel_scales(&layer, WEIGHT_LEVELS)?, 0);
                if let Some(bias) = node.input.get_mut(2) {
                    (*bias, variant) = (self.integer_bias(bias, &layer, input_scale, &mut scales)?, position + 1);
                }
                (node.input[0], node.input[1]) = (input, self.by_channel(&layer, scales, variant)?);
            }
            node.input
                .iter_mut()
                .filter(|name| for_all.contains(*name))
                .for_each(|name| *name = rounded[name].0.clone());
        }
        Ok(())
    }

    /// Adds the pair of nodes for a value. It gives their result, and its scale.
    fn rounded(&mut self, name: &str, [low, high]: [f32; 2]) -> Result<(String, f32)> {
        let step = if high - low > 255.0 * f32::MIN_POSITIVE { (high - low) / 255.0 } else { 1.0 };
        let scale = self.store(&format!("{name}_scale"), &Tensor::from_slice(&[step], Shape::default())?)?;
        let zero = Tensor::from_slice(&[(-low / step).round() as u8], Shape::default())?;
        let zero = self.store(&format!("{name}_zero_point"), &zero)?;
        let bytes = self.apply("QuantizeLinear", &[name, &scale, &zero], Vec::new(), &format!("{name}_quantized"));
        Ok((self.apply("DequantizeLinear", &[&bytes, &scale, &zero], Vec::new(), &format!("{name}_dequantized")), step))
    }

    /// An integer kernel adds its bias to its sums, in their unit. Where a bias would not fit in int32, as beside weights
    /// that are all but zero, the weight's scale is raised.
    fn integer_bias(&mut self, name: &str, layer: &Layer, input_scale: f32, scales: &mut Tensor) -> Result<String> {
        let outputs = &self.weights[&layer.weight].shape()[layer.output_axis..=layer.output_axis];
        let Some(bias) = self.weights.get(name).filter(|bias| bias.shape()[..] == *outputs) else {
            return Ok(name.into());
        };
        ensure!(
            bias.to_vec::<f32>()?.iter().all(|x| x.is_finite()),
            Value,
            "the bias {name:?} has a NaN or an infinity"
        );
        let least =
            bias.abs()?.div(f64::from(1 << 30))?.maximum(f64::from(f32::MIN_POSITIVE))?.div(f64::from(input_scale))?;
        *scales = scales.maximum(if self.has_axes { least } else { least.fold(Reduction::Max, 0)? })?;
        let scales = scales.mul(f64::from(input_scale))?;
        let integers = bias.astype(DType::F64)?.div(&scales)?.round()?;
        let integers = self.store(&format!("{name}_quantized"), &integers.astype(DType::I32)?)?;
        let (scales, axis) = (self.store(&format!("{name}_scale"), &scales)?, self.axis(0));
        Ok(self.apply("DequantizeLinear", &[&integers, &scales], axis, &format!("{name}_dequantized")))
    }
}
