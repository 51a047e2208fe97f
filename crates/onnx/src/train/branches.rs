//! Low-rank adapters for quantized layers. Their codes cannot take an update, so an adapter is a branch beside the layer:
//! `y = layer(x) + x @ down.T @ up.T`, in standard operators. Beside a convolution, the two products are convolutions too.

use std::collections::HashMap;

use pelton_ir::{DType, Result, TensorType, error};
use pelton_tensor::Tensor;

use crate::file::proto::{AttributeProto, GraphProto, NodeProto, TensorProto, ValueInfo};
use crate::file::{Dialect, File, tensor};
use crate::graph::Model;
use crate::value::Element;

/// The nodes that multiply a float input by a quantized matrix, or convolve it, and give floats.
pub struct QuantizedLayer {
    /// The name of its codes. A second layer with the same codes has a number after that.
    pub name: String,
    pub node: String,
    pub outputs: usize,
    pub inputs: usize,
    pub dtype: DType,
    /// There are several if each side of an If has the layer. They share one adapter.
    places: Vec<Place>,
}

/// The way into a subgraph: the outputs of the node that holds it, and its position among that node's subgraphs.
type Step = (Vec<String>, usize);

struct Place {
    /// The way from the main graph to the one that has the layer's nodes.
    path: Vec<Step>,
    /// The names of the values that go in and come out.
    ends: [String; 2],
    /// For a convolution, its attributes and the shape of its filters.
    conv: Option<(Vec<AttributeProto>, Vec<i64>)>,
}

#[derive(Clone, Default)]
struct Index<'a> {
    initializers: HashMap<&'a str, &'a TensorProto>,
    producers: HashMap<&'a str, &'a NodeProto>,
    /// The first node that reads each value.
    readers: HashMap<&'a str, &'a NodeProto>,
}

impl<'a> Index<'a> {
    /// Reports the layers of a graph and of its subgraphs, with their codes. This index is that of the graphs around it.
    fn search(mut self, graph: &'a GraphProto, path: &[Step], report: &mut dyn FnMut(&'a TensorProto, QuantizedLayer)) {
        let named = |names: &'a [String], node| names.iter().map(move |name| (name.as_str(), node));
        for name in graph.names() {
            self.initializers.remove(name);
            self.producers.remove(name);
        }
        self.initializers.extend(graph.initializer.iter().map(|tensor| (tensor.name(), tensor)));
        self.producers.extend(graph.node.iter().flat_map(|node| named(&node.output, node)));
        self.readers = graph.node.iter().rev().flat_map(|node| named(&node.input, node)).collect();
        for node in &graph.node {
            if let Some((codes, layer)) = self.layer(node, path) {
                report(codes, layer);
            }
            for (position, inner) in node.attribute.iter().flat_map(|attribute| &attribute.g).enumerate() {
                self.clone().search(inner, &[path, &[(node.output.clone(), position)]].concat(), report);
            }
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

    fn layer(&self, node: &'a NodeProto, path: &[Step]) -> Option<(&'a TensorProto, QuantizedLayer)> {
        let (mut first, mut last) = (node, node);
        let (codes, mut lens, dtype) = match node.op_type() {
            "MatMulNBits" | "MatMulBnb4" if node.int("transB") != Some(0) => {
                (self.stored(node, 1)?, vec![node.int("K")?, node.int("N")?], self.dtype(node, 2)?)
            }
            "MatMul" | "Gemm" | "Conv" if node.int("transA").unwrap_or(0) == 0 => self.dequantized(node, 1)?,
            op @ ("DynamicQuantizeMatMul" | "MatMulIntegerToFloat" | "MatMulInteger" | "ConvInteger") => {
                if op != "DynamicQuantizeMatMul" {
                    first = self.producer(node, 0, "DynamicQuantizeLinear")?;
                }
                if op.ends_with("Integer") {
                    last = self.reader(self.reader(node, "Cast")?, "Mul")?;
                }
                self.stored(node, 1).map(|codes| (codes, codes.dims.clone(), DType::F32))?
            }
            _ => return None,
        };
        if node.op_type() == "Gemm" && node.int("transB").unwrap_or(0) != 0 {
            lens.reverse();
        }
        let conv =
            (node.op_type().starts_with("Conv") && lens.len() > 2).then(|| (node.attribute.clone(), lens.clone()));
        if conv.is_some() {
            lens = vec![lens[1..].iter().try_fold(1i64, |all, &len| all.checked_mul(len))?, lens[0]];
        }
        let [inputs, outputs] = <[i64; 2]>::try_from(lens).ok()?.map(usize::try_from);
        let (name, ends) = (codes.name().into(), [first.input.first()?.clone(), last.output.first()?.clone()]);
        let places = vec![Place { path: path.to_vec(), ends, conv }];
        Some((
            codes,
            QuantizedLayer {
                name,
                node: node.name().into(),
                outputs: outputs.ok()?,
                inputs: inputs.ok()?,
                dtype,
                places,
            },
        ))
    }
}

impl Model {
    /// Those that the model's outputs need, in subgraphs too.
    pub fn quantized_layers(&self) -> Result<Vec<QuantizedLayer>> {
        let (mut graph, mut layers) = (self.file.graph().clone(), Vec::<(&TensorProto, QuantizedLayer)>::new());
        graph.set_outputs(self.outputs().iter().map(|port| ValueInfo::new(&port.name, None)).collect());
        graph.prune(&|_| true)?;
        Index::default().search(&graph, &[], &mut |codes, mut found| {
            let is_same = |(own, layer): &&mut (&TensorProto, QuantizedLayer)| {
                own.name() == codes.name()
                    && (layer.outputs, layer.inputs, layer.dtype) == (found.outputs, found.inputs, found.dtype)
                    && layer.places.iter().all(|place| place.excludes(&found.places[0]))
                    && (std::ptr::eq(*own, codes) || *own == codes)
            };
            if let Some((_, layer)) = layers.iter_mut().find(is_same) {
                return layer.places.append(&mut found.places);
            }
            let count = layers.iter().filter(|(own, _)| own.name() == codes.name()).count();
            found.name.extend((count > 0).then(|| format!("#{count}")));
            layers.push((codes, found));
        });
        Ok(layers.into_iter().map(|(_, layer)| layer).collect())
    }

    /// The file with a branch of zeros beside each named layer, and the names of each branch's `down` and `up`.
    pub fn with_branches(&self, names: &[String], rank: usize) -> Result<(File, Vec<[String; 2]>)> {
        let (layers, mut added) = (self.quantized_layers()?, Vec::new());
        let file = self.file.edited(Dialect::Standard, |graph, _| {
            let mut fresh = graph.fresh_names();
            for name in names {
                let layer = layers.iter().find(|layer| layer.name == *name);
                let layer = layer.ok_or_else(|| error!(Value, "there is no quantized layer {name:?}"))?;
                let factors = ["A", "B"].map(|it| fresh(&format!("{name}.lora_{it}")));
                for (factor, shape) in factors.iter().zip([[rank, layer.inputs], [layer.outputs, rank]]) {
                    let zeros = Tensor::full(TensorType::new(layer.dtype, shape), 0)?;
                    graph.initializer.push(tensor::named(factor, &zeros)?);
                }
                for place in &layer.places {
                    place.add_branch(place.graph_in(graph), &mut fresh, &factors, rank)?;
                }
                added.push(factors);
            }
            Ok(())
        })?;
        Ok((file, added))
    }
}

impl Place {
    /// Whether the two are on different sides of one If, so that no run has both.
    fn excludes(&self, other: &Self) -> bool {
        self.path.iter().zip(&other.path).find(|(own, other)| own != other).is_some_and(|(own, other)| own.0 == other.0)
    }

    fn graph_in<'a>(&self, main: &'a mut GraphProto) -> &'a mut GraphProto {
        self.path.iter().fold(main, |graph, (outputs, position)| {
            let holder = graph.node.iter_mut().find(|node| node.output == *outputs);
            holder.and_then(|node| node.subgraphs().nth(*position)).expect("the place was found in this graph")
        })
    }

    fn add_branch(
        &self,
        graph: &mut GraphProto,
        fresh: &mut impl FnMut(&str) -> String,
        factors: &[String; 2],
        rank: usize,
    ) -> Result<()> {
        let [mut x, result] = self.ends.clone();
        let base = fresh(&format!("{result}.base"));
        let outputs = graph.node.iter_mut().flat_map(|node| &mut node.output);
        outputs.filter(|output| **output == result).for_each(|output| output.clone_from(&base));
        // The later nodes stay in order, and with them the weights that their subgraphs hold.
        let later = graph
            .node
            .split_off(graph.node.iter().rposition(|node| node.output.contains(&base)).map_or(0, |at| at + 1));
        for factor in factors {
            let [weight, product] = ["weight", "product"].map(|it| fresh(&format!("{factor}.{it}")));
            if let Some((attributes, filters)) = &self.conv {
                let attribute =
                    filters_of(graph, fresh, [factor, &weight], (attributes, filters), *factor == factors[0], rank)?;
                graph.node.push(NodeProto { attribute, ..NodeProto::new("Conv", &[&x, &weight], &product) });
            } else {
                graph.node.push(NodeProto::new("Transpose", &[factor], &weight));
                graph.node.push(NodeProto::new("MatMul", &[&x, &weight], &product));
            }
            x = product;
        }
        graph.node.push(NodeProto::new("Add", &[&base, &x], &result));
        graph.node.extend(later);
        Ok(())
    }
}

/// Adds the nodes that make the filters `weight` from a factor, and gives the attributes of their convolution. `down`
/// slides as the layer's own filters do, once for each group, and `up` then mixes each group's channels.
fn filters_of(
    graph: &mut GraphProto,
    fresh: &mut impl FnMut(&str) -> String,
    [factor, weight]: [&str; 2],
    (attributes, filters): (&[AttributeProto], &[i64]),
    is_down: bool,
    rank: usize,
) -> Result<Vec<AttributeProto>> {
    let groups = attributes.iter().find(|it| it.name() == "group").and_then(|it| it.i).unwrap_or(1);
    let mut constant = |role: &str, values: &[i64]| {
        let name = fresh(&format!("{factor}.{role}"));
        graph.initializer.push(tensor::named(&name, &Tensor::from_slice(values, [values.len()])?)?);
        Ok::<_, pelton_ir::Error>(name)
    };
    let ones = vec![1; filters.len()];
    if !is_down {
        let shape = constant("shape", &[&[filters[0], rank as i64], &ones[2..]].concat())?;
        graph.node.push(NodeProto::new("Reshape", &[factor, &shape], weight));
        return Ok(vec![AttributeProto::int("group", groups)]);
    }
    let shape = constant("shape", &[&[rank as i64], &filters[1..]].concat())?;
    let (repeats, shared) =
        (constant("repeats", &[&[groups], &ones[1..]].concat())?, fresh(&format!("{factor}.shared")));
    graph.node.push(NodeProto::new("Reshape", &[factor, &shape], &shared));
    graph.node.push(NodeProto::new("Tile", &[&shared, &repeats], weight));
    Ok(attributes.to_vec())
}
