//! The option of the importer that reads a file as ONNX Runtime's training interface does.

use super::proto::{AttributeProto, ModelProto, NodeProto};

/// Says what a file's nodes mean. The importer restates the nodes of a dialect in standard ONNX, so a model that is
/// saved afterwards means the same to any runtime.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Dialect {
    #[default]
    Standard,
    /// The file is the forward part of a training model, which may use ONNX Runtime's training operators.
    Training,
    /// The file is an eval model: dropout is off, and batch normalization uses its running statistics.
    Evaluation,
}

/// ONNX Runtime's training operators give extra outputs for their gradients. Each row has the name of one, the standard
/// operator that it extends, and how many of its outputs are that operator's.
const TRAINING_OPERATORS: [(&str, &str, usize); 4] = [
    ("BatchNormInternal", "BatchNormalization", 1),
    ("ConcatTraining", "Concat", 1),
    ("GRUTraining", "GRU", 2),
    ("LSTMTraining", "LSTM", 3),
];

impl Dialect {
    pub(super) fn restate(self, model: &mut ModelProto) {
        if self != Self::Standard {
            model.graph.iter_mut().for_each(|graph| self.restate_nodes(&mut graph.node));
            model.functions.iter_mut().for_each(|function| self.restate_nodes(&mut function.node));
        }
    }

    fn restate_nodes(self, nodes: &mut Vec<NodeProto>) {
        nodes.retain(|node| self != Self::Training || !node.output.is_empty());
        for node in nodes {
            node.subgraphs().for_each(|graph| self.restate_nodes(&mut graph.node));
            let standard = TRAINING_OPERATORS.iter().find(|(name, ..)| *name == node.op_type());
            match (self, crate::ops::canonical_domain(node.domain()), node.op_type(), standard) {
                (Self::Training, "com.microsoft", _, Some(&(_, op, outputs))) => {
                    (node.op_type, node.domain) = (Some(op.into()), None);
                    drop_training_mode(node, outputs);
                }
                (Self::Evaluation, "", "BatchNormalization", _) => drop_training_mode(node, 1),
                (Self::Evaluation, "", "Dropout", _) => node.input.truncate(2),
                // By default ONNX ignores no label, but ONNX Runtime's training ignores the label -1.
                (_, "", "SoftmaxCrossEntropyLoss", _) if node.attribute.iter().all(|a| a.name() != "ignore_index") => {
                    node.attribute.push(AttributeProto::int("ignore_index", -1));
                }
                _ => {}
            }
        }
    }
}

fn drop_training_mode(node: &mut NodeProto, outputs: usize) {
    node.attribute.retain(|attribute| attribute.name() != "training_mode");
    node.output.truncate(outputs);
}
