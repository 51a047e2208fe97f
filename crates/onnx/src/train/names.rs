//! Gives weights back the names of their modules.
//!
//! An exporter that transposes a layer's matrix, or folds a normalization into its filters, names the result by a
//! counter, such as `onnx::MatMul_787` or `val_17`. The module still shows in the bias beside it, or in its node.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::LazyLock;

use prost::Message;
use regex_lite::Regex;

use super::roles::keeps_whole;
use super::{Role, Weight};
use crate::file::proto::{Entry, GraphProto, NodeProto, lossy};

/// A weight's own layer is never more nodes away than this.
const MOST_VISITED: usize = 16;

/// Whether it is a counter, a node's output, or the name of an operation that has been folded.
fn is_made_up(name: &str) -> bool {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        let counted = r"(onnx::\w+_|val_|_val_|_v_|const_fold_opt__)?\d+(_\d+)?";
        let folded = r"(t|permute|transpose|view|reshape|unsqueeze|expand|slice|split|cat|clone|_to_copy)(_\d+)*";
        Regex::new(&format!(r"^({counted}|{folded}|/.*_output_\d+)$")).expect("the pattern is valid")
    });
    PATTERN.is_match(name)
}

pub(super) fn name_by_modules(graph: &GraphProto, weights: &mut [Weight]) {
    let is_nameless = |weight: &Weight| weight.role == Role::Parameter && is_made_up(&weight.name);
    if !weights.iter().any(is_nameless) {
        return;
    }
    let layers = Layers::new(graph);
    let mut taken: HashSet<_> = weights.iter().map(|weight| weight.name.clone()).collect();
    let mut repeats = HashMap::<String, usize>::new();
    for weight in weights.iter_mut().filter(|weight| is_nameless(weight)) {
        let Some(wanted) = layers.name_for(&weight.name, weight.value.rank()) else { continue };
        // One module may have several weights of a kind, as a stack of recurrent layers does.
        let (mut name, count) = (wanted.clone(), repeats.entry(wanted.clone()).or_default());
        while !taken.insert(name.clone()) {
            *count += 1;
            name = format!("{wanted}_{count}");
        }
        weight.module_name = Some(name);
    }
}

#[derive(Default)]
struct Layers<'a> {
    /// By the name of a value, the nodes that read it, and as which input.
    readers: HashMap<&'a str, Vec<(&'a NodeProto, usize)>>,
    /// The paths of the modules that own a named weight, by the scopes of their nodes, and likewise for their parents.
    /// A scope lacks the containers that were never called, such as a `ModuleDict`.
    modules: HashMap<Vec<String>, Vec<String>>,
}

impl<'a> Layers<'a> {
    fn new(graph: &'a GraphProto) -> Self {
        let mut layers = Self::default();
        layers.add(graph);
        layers
    }

    fn add(&mut self, graph: &'a GraphProto) {
        for node in &graph.node {
            for (input, name) in node.input.iter().enumerate() {
                self.readers.entry(name).or_default().push((node, input));
                if let Some(module) = name.strip_suffix(".weight").or_else(|| name.strip_suffix(".bias")) {
                    self.learn(scope(node), parts(module));
                }
            }
            node.attribute.iter().flat_map(|attribute| &attribute.g).for_each(|graph| self.add(graph));
        }
    }

    fn learn(&mut self, mut scope: Vec<String>, mut module: Vec<String>) {
        // A tied weight is also used far from its own module.
        if module.ends_with(&scope) {
            while !scope.is_empty() && scope != module {
                self.modules.entry(scope.clone()).or_insert_with(|| module.clone());
                scope.pop();
                module.pop();
            }
        }
    }

    fn name_for(&self, weight: &str, rank: usize) -> Option<String> {
        let (node, input) = self.layer_of(weight)?;
        let member = match (node.op_type(), input) {
            ("LSTM" | "GRU" | "RNN", 1) => "weight_ih",
            ("LSTM" | "GRU" | "RNN", 2) => "weight_hh",
            ("LSTM" | "GRU" | "RNN", 3) => "bias",
            ("Add", _) | (_, 2) if rank == 1 => "bias",
            _ => "weight",
        };
        if let Some(owner) = self.bias_of(node).and_then(|bias| bias.strip_suffix("bias")) {
            return Some(format!("{owner}{member}"));
        }
        let scope = scope(node);
        let known = (1..=scope.len()).rev().find_map(|len| Some((self.modules.get(&scope[..len])?, len)));
        let module = known.map_or_else(|| scope.clone(), |(module, len)| [module, &scope[len..]].concat());
        (!module.is_empty()).then(|| format!("{}.{member}", module.join(".")))
    }

    /// The first node that does more with a value than hand it on.
    fn layer_of(&self, value: &str) -> Option<(&'a NodeProto, usize)> {
        let readers = |value: &str| self.readers.get(value).into_iter().flatten().copied().take(MOST_VISITED);
        let mut pending: VecDeque<_> = readers(value).collect();
        for _ in 0..MOST_VISITED {
            let (node, input) = pending.pop_front()?;
            if input != 0 || !keeps_whole(node.op_type()) {
                return Some((node, input));
            }
            pending.extend(node.output.iter().flat_map(|output| readers(output)));
        }
        None
    }

    /// The name of what a product or a convolution adds to its result, if the model's author gave it one.
    fn bias_of(&self, node: &'a NodeProto) -> Option<&'a str> {
        let names = match node.op_type() {
            "Gemm" | "Conv" | "ConvTranspose" => &node.input,
            "MatMul" => match self.readers.get(&**node.output.first()?)?[..] {
                [(sum, _)] if sum.op_type() == "Add" && scope(sum) == scope(node) => &sum.input,
                _ => return None,
            },
            _ => return None,
        };
        names.iter().map(String::as_str).find(|name| name.ends_with("bias"))
    }
}

fn parts(path: &str) -> Vec<String> {
    path.split('.').filter(|part| !part.is_empty()).map(str::to_owned).collect()
}

/// The path of the module whose code made a node. It is empty for the model itself, and where the file does not tell.
fn scope(node: &NodeProto) -> Vec<String> {
    let notes = node.metadata_props.iter().filter_map(|bytes| Entry::decode(bytes.clone()).ok());
    if let Some(note) = notes.into_iter().find(|note| note.key() == b"pkg.torch.onnx.name_scopes") {
        // A list in Python's notation, such as `['', 'block', 'block.fc', 'linear']`, that ends with the operation.
        return lossy(note.value()).rsplit('\'').nth(3).map(parts).unwrap_or_default();
    }
    // In `/layer1/layer1.0/conv1/Conv`, an item of a container repeats the name of the container.
    let mut steps: Vec<&str> = Vec::new();
    for step in node.name().rsplit_once('/').map_or("", |(scope, _)| scope).split('/') {
        let is_item_of = |container: &&str| step.strip_prefix(container).is_some_and(|index| index.starts_with('.'));
        if steps.last().is_some_and(is_item_of) {
            steps.pop();
        }
        steps.push(step);
    }
    steps.into_iter().flat_map(parts).collect()
}
