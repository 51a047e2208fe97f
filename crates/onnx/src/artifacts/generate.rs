//! Makes the training model, the eval model and the optimizer model from a model for inference.

use std::collections::HashSet;
use std::sync::Arc;

use pelton_ir::{DType, Result, bail};

use super::declaration::{declaration, declarations};
use crate::file::proto::{
    AttributeProto, Entry, GraphProto, InnerType, ModelProto, NodeProto, OperatorSetId, ShapeProto, TypeProto,
    ValueInfo,
};
use crate::file::{Dialect, File, Saved};
use crate::ops::canonical_domain;
use crate::value::Element;

/// This key and version in a model's metadata mark a training model of Pelton's, which has no gradient nodes.
pub const TRAINING_MODEL_MARK: (&str, &str) = ("pelton.training_model", "1");

/// Each loss is a mean over the elements.
#[derive(Clone, Copy, PartialEq)]
pub enum Loss {
    Squared,
    CrossEntropy,
    BinaryCrossEntropy,
    Absolute,
}

/// Says how to train a model.
pub struct Recipe {
    /// These initializers become inputs.
    pub parameters: HashSet<String>,
    pub loss: Option<Loss>,
    /// With a loss, these are its prediction and optionally its target. Without one, they are the first outputs.
    pub operands: Vec<String>,
    pub additional_outputs: Vec<String>,
}

impl Recipe {
    /// Gives the training model and the eval model.
    pub fn models(&self, file: &Arc<File>) -> Result<[File; 2]> {
        let mut training = file.edited(Dialect::Standard, |graph, _| {
            let first = match self.loss {
                Some(loss) => vec![self.add_loss(loss, file, graph)?],
                None => declarations(file, &self.operands)?,
            };
            graph.set_outputs([first, declarations(file, &self.additional_outputs)?].concat());
            let stored: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
            graph.input.retain(|input| !stored.contains(input.name()));
            for tensor in graph.initializer.extract_if(.., |tensor| self.parameters.contains(tensor.name())) {
                let shape = Some(ShapeProto::fixed(&tensor.dims));
                graph.input.push(ValueInfo::tensor(tensor.name(), tensor.data_type(), shape));
            }
            Ok(())
        })?;
        let evaluation = training.edited(Dialect::Evaluation, |_, _| Ok(()))?;
        let (key, version) = TRAINING_MODEL_MARK;
        training.proto.metadata_props.retain(|entry| entry.key() != key.as_bytes());
        training.proto.metadata_props.push(Entry { key: Some(key.into()), value: Some(version.into()) });
        Ok([training, evaluation])
    }

    /// Adds the nodes of the loss, and an input for the target unless the graph has that value. Declares the result.
    fn add_loss(&self, loss: Loss, file: &Arc<File>, graph: &mut GraphProto) -> Result<ValueInfo> {
        let has_classes = loss == Loss::CrossEntropy;
        let (prediction, target) = match &self.operands[..] {
            [prediction] => (&**prediction, if has_classes { "labels" } else { "target" }),
            [prediction, target] => (&**prediction, &**target),
            operands => bail!(Value, "a loss takes a prediction and a target, not {operands:?}"),
        };
        let mut result = String::from("onnx::loss");
        while graph.names().any(|name| name.starts_with(&result)) {
            result.push('_');
        }
        let predicted = declaration(file, prediction)?.tensor_type();
        if graph.names().all(|name| name != target) {
            let (mut element, mut shape) = (predicted.elem_type(), predicted.shape.clone());
            if has_classes {
                element = Element::Plain(DType::I64).code();
                shape.iter_mut().filter(|shape| shape.dim.len() > 1).for_each(|shape| _ = shape.dim.remove(1));
            }
            graph.input.push(ValueInfo::tensor(target, element, shape));
        }
        let [a, b, errors] = [0, 1, 2].map(|step| format!("{result}::{step}"));
        let (node, operands) = (NodeProto::new, &[prediction, target]);
        graph.node.extend(match loss {
            Loss::CrossEntropy => vec![node("SoftmaxCrossEntropyLoss", operands, &result)],
            Loss::Squared => vec![node("Sub", operands, &a), node("Mul", &[&a, &a], &errors)],
            Loss::Absolute => vec![node("Sub", operands, &a), node("Abs", &[&a], &errors)],
            // Unlike the logarithm of a sigmoid, softplus(x) - x * target stays finite.
            Loss::BinaryCrossEntropy => {
                vec![node("Softplus", &[prediction], &a), node("Mul", operands, &b), node("Sub", &[&a, &b], &errors)]
            }
        });
        if !has_classes {
            let attribute = vec![AttributeProto::int("keepdims", 0)];
            graph.node.push(NodeProto { attribute, ..node("ReduceMean", &[&errors], &result) });
        }
        Ok(ValueInfo::tensor(&result, predicted.elem_type(), Some(ShapeProto::default())))
    }
}

/// Gives the optimizer model that ONNX Runtime would write for `file`, for AdamW or else for SGD.
pub fn optimizer_model(file: &File, is_adamw: bool, dtype: DType) -> Result<Saved> {
    let single = |name, dtype| ValueInfo::tensor(name, Element::Plain(dtype).code(), Some(ShapeProto::fixed(&[1])));
    let sequence = |&name| {
        let items = InnerType { elem_type: ValueInfo::tensor("", Element::Plain(dtype).code(), None).ty };
        ValueInfo::new(name, Some(TypeProto { sequence_type: Some(items.into()), ..Default::default() }))
    };
    let names = ["learning_rate", "step", "params", "gradients", "first_order_moments", "second_order_moments"];
    let mut input = vec![single(names[0], DType::F32), single(names[1], DType::I64)];
    input.extend(names[2..5 + usize::from(is_adamw)].iter().map(sequence));
    let node = if is_adamw {
        let floats = [("alpha", 0.9), ("beta", 0.999), ("epsilon", 1e-6), ("weight_decay", 0.0)];
        let mut attribute = Vec::from(floats.map(|(name, value)| AttributeProto::float(name, value)));
        attribute.extend(["correct_bias", "adam_mode"].map(|name| AttributeProto::int(name, 1)));
        NodeProto { attribute, ..NodeProto::new("AdamWOptimizer", &names, "updated") }
    } else {
        NodeProto::new("SGDOptimizerV2", &["learning_rate", "params", "gradients"], "updated")
    };
    let (domain, output) = (Some(String::from("com.microsoft")), vec![single("updated", DType::Bool)]);
    let node = vec![NodeProto { domain: domain.clone(), ..node }];
    let standard = file.proto.opset_import.iter().rfind(|opset| canonical_domain(opset.domain()).is_empty());
    let opsets = [(domain, 1), (Some(String::new()), standard.map_or(1, OperatorSetId::version))];
    let model = ModelProto {
        ir_version: Some(8),
        producer_name: Some("pelton".into()),
        opset_import: opsets.map(|(domain, version)| OperatorSetId { domain, version: Some(version) }).into(),
        graph: Some(GraphProto { name: Some("graph".into()), node, input, output, ..Default::default() }),
        ..Default::default()
    };
    Saved::new(model, Default::default(), Default::default(), "", Some(false))
}
