//! Computes at once what depends on no input and no symbol.

use pelton_ir::{DType, Graph, Literal, Node, NodeKind, Op, Outputs, Result, Scalar, TensorType};

use crate::{Rewriter, Uses};

/// Runs an operation as the provider would, so that folding changes no bit. It gets the types of the results.
pub type Evaluator<'a> = &'a dyn Fn(&Op, &[&Literal], &[&TensorType]) -> Result<Outputs<Literal>>;

/// The bytes of one node's results.
const LARGEST: usize = 1 << 20;
/// The bytes that are read and written, and the multiply-adds, for a whole graph.
const BUDGET: usize = 1 << 25;

pub fn fold_constants(graph: &Graph, evaluate: Evaluator<'_>) -> Result<Graph> {
    let (uses, is_constant) = (Uses::of(graph), constant_nodes(graph));
    let mut folder = Folder { graph, evaluate, known: vec![None; graph.value_count()], budget: BUDGET };
    let mut rewriter = Rewriter::new(graph);
    for (node, &is_foldable) in graph.nodes().iter().zip(&is_constant) {
        let is_needed = || uses.readers(node.outputs[0]).iter().any(|&reader| is_constant[reader]);
        let results = match &node.kind {
            NodeKind::Op(Op::Constant(literal)) => Some(folder.remember(node, Outputs::from_buf([literal.clone()]))),
            // These take less room than their results, so they stay.
            NodeKind::Op(op @ (Op::Full { .. } | Op::Iota { .. } | Op::Broadcast(_))) => {
                if is_foldable && is_needed() {
                    folder.run(op, node);
                }
                None
            }
            NodeKind::Op(op) if is_foldable => folder.run(op, node),
            _ => None,
        };
        match results {
            Some(results) => {
                let values = results.into_iter().map(|literal| rewriter.apply(as_operation(literal), &[]));
                let values = values.collect::<Result<Outputs<_>>>()?;
                rewriter.replace(&node.outputs, &values)?;
            }
            None => rewriter.copy(node)?,
        }
    }
    Ok(rewriter.finish())
}

/// For each node, whether it gives the same at every run and has small results.
fn constant_nodes(graph: &Graph) -> Vec<bool> {
    let mut is_constant = vec![false; graph.value_count()];
    let classify = |node: &Node| {
        let NodeKind::Op(op) = &node.kind else { return false };
        let mut holds = !matches!(op, Op::Random { .. } | Op::After | Op::Copy)
            && node.inputs.iter().all(|input| is_constant[input.index()]);
        if holds {
            graph.for_each_size(node, &mut |size| holds &= size.constant().is_some());
            let is_small = |&output| graph.type_of(output).tensor().is_ok_and(|ty| ty.known_bytes() <= LARGEST);
            holds &= matches!(op, Op::Constant(_)) || node.outputs.iter().all(is_small);
        }
        node.outputs.iter().for_each(|output| is_constant[output.index()] = holds);
        holds
    };
    graph.nodes().iter().map(classify).collect()
}

struct Folder<'a> {
    graph: &'a Graph,
    evaluate: Evaluator<'a>,
    known: Vec<Option<Literal>>,
    budget: usize,
}

impl Folder<'_> {
    /// What fails stays in the graph, and fails when it runs.
    fn run(&mut self, op: &Op, node: &Node) -> Option<Outputs<Literal>> {
        let operands =
            node.inputs.iter().map(|input| self.known[input.index()].as_ref()).collect::<Option<Vec<_>>>()?;
        let inputs: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
        let results = node.outputs.iter().map(|&output| self.graph.type_of(output).tensor().ok());
        let results = results.collect::<Option<Vec<_>>>()?;
        let bytes = inputs.iter().chain(&results).map(|ty| ty.known_bytes());
        let cost = bytes.fold(op.multiply_adds(&inputs, results[0]), usize::saturating_add);
        self.budget = self.budget.checked_sub(cost)?;
        let results = (self.evaluate)(op, &operands, &results).ok()?;
        Some(self.remember(node, results))
    }

    fn remember(&mut self, node: &Node, results: Outputs<Literal>) -> Outputs<Literal> {
        node.outputs
            .iter()
            .zip(&results)
            .for_each(|(output, literal)| self.known[output.index()] = Some(literal.clone()));
        results
    }
}

/// One value everywhere becomes `Full`, which other passes can see through.
fn as_operation(literal: Literal) -> Op {
    let mut elements = literal.bytes().chunks_exact(literal.ty().dtype.bytes());
    let uniform = elements.next().filter(|&first| elements.all(|element| element == first));
    match uniform.and_then(|element| scalar(literal.ty().dtype, element)) {
        Some(value) => Op::Full { value, ty: literal.ty().clone() },
        None => Op::Constant(literal),
    }
}

fn scalar(dtype: DType, element: &[u8]) -> Option<Scalar> {
    let real = |value: f64| (!value.is_nan()).then_some(Scalar::Float(value));
    match dtype {
        DType::Bool => Some((element[0] != 0).into()),
        DType::I32 => Some(i64::from(i32::from_ne_bytes(element.try_into().ok()?)).into()),
        DType::I64 => Some(i64::from_ne_bytes(element.try_into().ok()?).into()),
        DType::F32 => real(f32::from_ne_bytes(element.try_into().ok()?).into()),
        DType::F64 => real(f64::from_ne_bytes(element.try_into().ok()?)),
        _ => None,
    }
}
