//! Cuts a model before its *head*: the last product with a weight, and what follows on the way to an output.
//!
//! A language model's head makes a logit for each word of the vocabulary from each position. Once it is cut off, it can be
//! applied to only the positions that matter, and to a few of those at a time.

use std::collections::{HashMap, HashSet};

use crate::graph::{Id, Model, Node};

/// The operators that treat each position alike and on its own, if their other inputs are weights.
const PRODUCTS: [&str; 4] = ["MatMul", "FusedMatMul", "MatMulNBits", "MatMulBnb4"];
const ELEMENTWISE: [&str; 7] = ["Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh"];

/// The one value from which the head computes `output`. If there is no such value, that is the output itself.
pub(super) fn input_of_head(model: &Model, output: Id) -> Id {
    let (mut varying, mut producers): (HashSet<_>, _) = (model.body.inputs.iter().copied().collect(), HashMap::new());
    for (position, node) in model.body.nodes.iter().enumerate() {
        if !node.bodies.is_empty() || node.inputs.iter().flatten().any(|id| varying.contains(id)) {
            varying.extend(node.outputs.iter().flatten());
        }
        producers.extend(node.outputs.iter().flatten().map(|&id| (id, position)));
    }
    let is_by_position = |node: &Node| match PRODUCTS.contains(&&*node.op) {
        true => !node.inputs[1..].iter().flatten().any(|id| varying.contains(id)),
        false => ELEMENTWISE.contains(&&*node.op),
    };
    // The latest node joins the head, until that has a product and reads a single value. It may read several in between,
    // where an adapter is a branch beside the product.
    let (mut read, mut has_product) = (HashSet::from([output]), false);
    while let Some(&latest) = read.iter().max_by_key(|id| producers.get(id)) {
        if has_product && read.len() == 1 {
            return latest;
        }
        let Some(node) = producers.get(&latest).map(|&at| &model.body.nodes[at]).filter(|node| is_by_position(node))
        else {
            break;
        };
        has_product |= PRODUCTS.contains(&&*node.op);
        read.remove(&latest);
        read.extend(node.inputs.iter().flatten().filter(|id| varying.contains(id)));
    }
    output
}
