//! Quantizes weights alone. Matrices become MatMulNBits, tables GatherBlockQuantized, and filters int8 by channel.

use std::collections::{HashMap, HashSet};

use pelton_ir::{DType, Result};
use pelton_ops::quantization::quantize;
use pelton_tensor::Tensor;

use super::{Editor, Form, Layer};
use crate::file::proto::{AttributeProto as Attribute, GraphProto, NodeProto};

/// A smaller table, such as one of positions or token types, stays as it is.
const LEAST_TABLE_ELEMENTS: usize = 1 << 18;
/// The `accuracy_level` that lets a runtime round a product's input to 8 bits.
const INT8: i64 = 4;

impl Editor<'_> {
    /// `outer` has the transposed weights of the graphs around this one.
    pub(super) fn replace_layers(
        &mut self,
        graph: &mut GraphProto,
        outer: &HashMap<String, String>,
        format: [usize; 2],
    ) -> Result<()> {
        let mut transposes = self.transposes(graph);
        let own: HashSet<_> = graph.names().collect();
        transposes.extend(outer.clone().into_iter().filter(|(name, _)| !own.contains(name.as_str())));
        for mut node in std::mem::take(&mut graph.node) {
            node.subgraphs().try_for_each(|inner| self.replace_layers(inner, &transposes, format))?;
            match self.layer(&node, &transposes) {
                Some(layer) if node.op_type() != "Conv" => graph.node.extend(self.product(&mut node, &layer, format)?),
                Some(layer) if self.weights[&layer.weight].dtype() == DType::F32 && self.has_axes => {
                    node.input[1] = self.by_channel(&layer, self.channel_scales(&layer, i8::MAX.into())?, 0)?;
                }
                _ => {}
            }
            graph.node.push(node);
        }
        Ok(())
    }

    /// Changes the node. If it has a bias, it becomes the addition of that, and the product is given back.
    fn product(&mut self, node: &mut NodeProto, layer: &Layer, [bits, block]: [usize; 2]) -> Result<Option<NodeProto>> {
        let (parts, shape) = (self.in_blocks(layer, [bits, block])?, self.weights[&layer.weight].shape());
        let (outputs, inputs) = (shape[layer.output_axis].known()?, shape[1 - layer.output_axis].known()?);
        let counts = [("K", inputs), ("N", outputs), ("bits", bits), ("block_size", block)];
        let mut attribute = Vec::from(counts.map(|(name, count)| Attribute::int(name, count as i64)));
        attribute.push(Attribute::int("accuracy_level", INT8));
        let operands = [&*node.input[0], &parts[0], &parts[1], &parts[2]];
        let product = NodeProto::new("com.microsoft.MatMulNBits", &operands, &node.output[0]);
        let mut product = NodeProto { name: node.name.clone(), attribute, ..product };
        let Some(bias) = node.input.get(2).filter(|bias| !bias.is_empty()) else {
            *node = product;
            return Ok(None);
        };
        product.output[0] = (self.fresh)(&format!("{}_unbiased", node.output[0]));
        *node = NodeProto::new("Add", &[&product.output[0], bias], &node.output[0]);
        Ok(Some(product))
    }

    /// The names of the codes, the scales and the zero points.
    fn in_blocks(
        &mut self,
        Layer { weight: name, output_axis }: &Layer,
        [bits, block]: [usize; 2],
    ) -> Result<Vec<String>> {
        self.once(name, Form::Blocks(*output_axis), |editor, weight| {
            let parts = quantize(&weight.move_axis(*output_axis, 0)?, bits, block)?.parts;
            let names = ["quantized", "scales", "zero_points"].map(|part| format!("{name}_{part}"));
            names.iter().zip(&parts).map(|(name, part)| editor.store(name, part)).collect()
        })
    }

    /// A table that is also a product's matrix shares that one's codes. Any other gets 8 bits, since fewer would make no
    /// lookup faster, and a row's errors do not average out as those of a sum do.
    pub(super) fn replace_tables(&mut self, graph: &mut GraphProto, [bits, block]: [usize; 2]) -> Result<()> {
        for node in &mut graph.node {
            node.subgraphs().try_for_each(|inner| self.replace_tables(inner, [bits, block]))?;
            let looks_up = node.op_type() == "Gather" && node.int("axis").unwrap_or(0) == 0;
            let table =
                node.input.first().and_then(|name| self.weights.get(name)).filter(|it| looks_up && it.rank() == 2);
            let Some([rows, width]) = table.map(|it| [0, 1].map(|axis| it.shape()[axis].constant().unwrap_or(0)))
            else {
                continue;
            };
            let name = node.input[0].clone();
            let is_tied = self.made.contains_key(&(name.clone(), Form::Blocks(0)));
            if width % block as i64 != 0 || (!is_tied && rows * width < LEAST_TABLE_ELEMENTS as i64) {
                continue;
            }
            let bits = if is_tied { bits } else { 8 };
            let parts = self.in_blocks(&Layer { weight: name.clone(), output_axis: 0 }, [bits, block])?;
            // A second lookup of a table finds it made, so the bits are read off its codes.
            let stored = self.initializers.iter().find(|tensor| tensor.name() == parts[0]);
            let bits = stored.map_or(0, |codes| codes.dims[2] * 8 / block as i64);
            let shape = self.store(&format!("{name}_shape"), &Tensor::from_slice(&[rows, -1], [2usize])?)?;
            let codes = self.apply("Reshape", &[&parts[0], &shape], Vec::new(), &format!("{name}_rows"));
            let settings = [("bits", bits), ("block_size", block as i64), ("gather_axis", 0), ("quantize_axis", 1)];
            let operands = [&*codes, &node.input[1], &parts[1], &parts[2]];
            let lookup = NodeProto::new("com.microsoft.GatherBlockQuantized", &operands, &node.output[0]);
            let attribute = settings.map(|(name, value)| Attribute::int(name, value)).into();
            *node = NodeProto { name: node.name.clone(), attribute, ..lookup };
        }
        Ok(())
    }
}
