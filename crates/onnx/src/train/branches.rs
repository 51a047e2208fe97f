//! Low-rank adapters for quantized layers. Their codes cannot take an update, so an adapter is a branch beside the layer:
//! `y = layer(x) + x @ down.T @ up.T`, in standard operators.

use std::collections::HashMap;

use pelton_ir::{DType, Result, TensorType, error};
use pelton_tensor::Tensor;

use crate::file::proto::{GraphProto, NodeProto, TensorProto, ValueInfo};
use crate::file::{Dialect, File, tensor};
use crate::graph::Model;
use crate::value::Element;

/// The nodes that multiply a float input by a quantized matrix, and give floats.
pub struct QuantizedLayer {
    /// The name of its codes. A second layer with the same codes has a number after that.
    pub name: String,
    pub node: String,
    pub outputs: usize,
    pub inputs: usize,
    pub dtype: DType,
    /// The names of the values that go in and come out.
    ends: [String; 2],
}

struct Index<'a> {
    initializers: HashMap<&'a str, &'a TensorProto>,
    producers: HashMap<&'a str, &'a NodeProto>,
    /// The first node that reads each value.
    readers: HashMap<&'a str, &'a NodeProto>,
}

impl<'a> Index<'a> {
    fn new(graph: &'a GraphProto) -> Self {
        let named = |names: &'a [String], node| names.iter().map(move |name| (name.as_str(), node));
        Self {
            initializers: graph.initializer.iter().map(|tensor| (tensor.name(), tensor)).collect(),
            producers: graph.node.iter().flat_map(|node| named(&node.output, node)).collect(),
            readers: graph.node.iter().rev().flat_map(|node| named(&node.input, node)).collect(),
        }
    }

    fn stored(&self, node: &NodeProto, input: usize) -> Option<&'a TensorProto> {
        self.initializers.get(node.input.get(input)?.as_str()).copied()
    }

    fn dtype(&self, node: &NodeProto, input: usize) -> Option<DType> {
        Element::from_code(self.stored(node, input)?.data_type().into()).ok()?.dtype().ok()
    }

    fn producer(&self, node: &NodeProto, input: usize, op: &str) -> Option<&'a NodeProto> {
        self.producers.get(node.input.get(input)?.as_str()).copied().filter(|found| found.op_type() == op)
    }

    fn reader(&self, node: &NodeProto, op: &str) -> Option<&'a NodeProto> {
        self.readers.get(node.output.first()?.as_str()).copied().filter(|found| found.op_type() == op)
    }

    /// The codes, the sizes and the dtype of a matrix that is dequantized for this input, and perhaps transposed.
    fn dequantized(&self, node: &NodeProto, input: usize) -> Option<(&'a TensorProto, Vec<i64>, DType)> {
        if let Some(transpose) = self.producer(node, input, "Transpose") {
            let (codes, mut lens, dtype) = self.dequantized(transpose, 0).filter(|_| transpose.reverses_two_axes())?;
            lens.reverse();
            return Some((codes, lens, dtype));
        }
        let wanted = |node: &NodeProto| Element::from_code(node.int("output_dtype")?).ok()?.dtype().ok();
        if let Some(packed) = self.producer(node, input, "DequantizePacked") {
            let lens = packed.attribute.iter().find(|attribute| attribute.name() == "shape")?.ints.clone();
            return Some((self.stored(packed, 0)?, lens, wanted(packed).unwrap_or(DType::F32)));
        }
        let linear = self.producer(node, input, "DequantizeLinear")?;
        let codes = self.stored(linear, 0)?;
        Some((codes, codes.dims.clone(), wanted(linear).or_else(|| self.dtype(linear, 1))?))
    }

    fn layer(&self, node: &'a NodeProto) -> Option<QuantizedLayer> {
        let (mut first, mut last) = (node, node);
        let (codes, mut lens, dtype) = match node.op_type() {
            "MatMulNBits" | "MatMulBnb4" if node.int("transB") != Some(0) => {
                (self.stored(node, 1)?, vec![node.int("K")?, node.int("N")?], self.dtype(node, 2)?)
            }
            "MatMul" | "Gemm" if node.int("transA").unwrap_or(0) == 0 => self.dequantized(node, 1)?,
            op @ ("DynamicQuantizeMatMul" | "MatMulIntegerToFloat" | "MatMulInteger") => {
                if op != "DynamicQuantizeMatMul" {
                    first = self.producer(node, 0, "DynamicQuantizeLinear")?;
                }
                if op == "MatMulInteger" {
                    last = self.reader(self.reader(node, "Cast")?, "Mul")?;
                }
                self.stored(node, 1).map(|codes| (codes, codes.dims.clone(), DType::F32))?
            }
            _ => return None,
        };
        if node.op_type() == "Gemm" && node.int("transB").unwrap_or(0) != 0 {
            lens.reverse();
        }
        let [inputs, outputs] = <[i64; 2]>::try_from(lens).ok()?.map(usize::try_from);
        let (name, ends) = (codes.name().into(), [first.input.first()?.clone(), last.output.first()?.clone()]);
        Some(QuantizedLayer {
            name,
            node: node.name().into(),
            outputs: outputs.ok()?,
            inputs: inputs.ok()?,
            dtype,
            ends,
        })
    }
}

impl Model {
    /// Those of the main graph that the model's outputs need.
    pub fn quantized_layers(&self) -> Result<Vec<QuantizedLayer>> {
        let (mut graph, mut counts) = (self.file.graph().clone(), HashMap::new());
        graph.set_outputs(self.outputs().iter().map(|port| ValueInfo::new(&port.name, None)).collect());
        graph.prune(&|_| true)?;
        let index = Index::new(&graph);
        let mut layers: Vec<_> = graph.node.iter().filter_map(|node| index.layer(node)).collect();
        for layer in &mut layers {
            let count = counts.entry(layer.name.clone()).and_modify(|count| *count += 1).or_insert(0);
            layer.name.extend((*count > 0).then(|| format!("#{count}")));
        }
        Ok(layers)
    }

    /// The file with a branch of zeros beside each named layer, and the names of each branch's `down` and `up`.
    pub fn with_branches(&self, names: &[String], rank: usize) -> Result<(File, Vec<[String; 2]>)> {
        let (layers, mut added) = (self.quantized_layers()?, Vec::new());
        let file = self.file.edited(Dialect::Standard, |graph, _| {
            let mut fresh = graph.fresh_names();
            for name in names {
                let layer = layers.iter().find(|layer| layer.name == *name);
                let layer = layer.ok_or_else(|| error!(Value, "there is no quantized layer {name:?}"))?;
                let [mut x, result] = layer.ends.clone();
                let (base, factors) =
                    (fresh(&format!("{result}.base")), ["A", "B"].map(|it| fresh(&format!("{name}.lora_{it}"))));
                let outputs = graph.node.iter_mut().flat_map(|node| &mut node.output);
                outputs.filter(|output| **output == result).for_each(|output| output.clone_from(&base));
                for (factor, shape) in factors.iter().zip([[rank, layer.inputs], [layer.outputs, rank]]) {
                    graph
                        .initializer
                        .push(tensor::named(factor, &Tensor::full(TensorType::new(layer.dtype, shape), 0)?)?);
                    let [transposed, product] = ["transposed", "product"].map(|it| fresh(&format!("{factor}.{it}")));
                    graph.node.push(NodeProto::new("Transpose", &[factor], &transposed));
                    graph.node.push(NodeProto::new("MatMul", &[&x, &transposed], &product));
                    x = product;
                }
                graph.node.push(NodeProto::new("Add", &[&base, &x], &result));
                added.push(factors);
            }
            Ok(())
        })?;
        Ok((file, added))
    }
}
