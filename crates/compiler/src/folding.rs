//! Constant folding: computes once, before a program runs, what depends on no input and no symbol.
//!
//! A [`Folder`] decides what is worth computing. A trace asks it about each operation on a model's weights, and the
//! pass [`fold_constants`] asks it about each node whose operands are literals. A device does the arithmetic.

use pelton_ir::{
    DType, Effect, Few, Graph, Literal, Node, NodeKind, Op, Outputs, REACH, Result, Scalar, TensorType, ValueId,
};

use crate::Rewriter;

/// Results of up to this many bytes are never too large.
const SMALL_BYTES: usize = 1 << 20;
/// An array may be larger than that, if it is at most this many times as large as its operands.
const MOST_GROWTH: usize = 8;
/// The budget for the literals of one graph.
const LITERAL_BUDGET: usize = 1 << 25;

/// Admits operations on known operands until its budget is spent. The default admits none.
#[derive(Default)]
pub struct Folder {
    /// The work that is left, roughly in bytes written.
    budget: usize,
    /// Whether the values are literals. Those cost more than arrays: they are copied to the device and back, and a
    /// result takes memory beside its operands, which the original graph still holds.
    has_literals: bool,
}

impl Folder {
    /// A folder for arrays, which stay on their device.
    pub fn new(budget: usize) -> Self {
        Self { budget, has_literals: false }
    }

    /// If the operation should be computed now, charges it to the budget and gives the types of its results.
    pub fn admit(&mut self, op: &Op, operands: &[&TensorType]) -> Option<Outputs<TensorType>> {
        if self.budget == 0 || op.symbolic_size().is_some() {
            return None;
        }
        let results = op.infer(operands).ok()?;
        let bytes = |sum: usize, ty: &TensorType| sum.saturating_add(ty.known_bytes());
        let (read, written) = (operands.iter().copied().fold(0, bytes), results.iter().fold(0, bytes));
        let arithmetic = op.multiply_adds(operands, &results[0]);
        let (largest, effort) = match self.has_literals {
            true => (SMALL_BYTES, read.saturating_add(arithmetic)),
            false => (read.saturating_mul(MOST_GROWTH).max(SMALL_BYTES), arithmetic / 16),
        };
        self.budget = self.budget.checked_sub(written.saturating_add(effort)).filter(|_| written <= largest)?;
        Some(results)
    }
}

/// Runs an operation as the provider would, so that folding changes no bit. It gets the types of the results.
pub type Evaluator<'a> = &'a dyn Fn(&Op, &[&Literal], &[&TensorType]) -> Result<Outputs<Literal>>;

/// A node that fails is left in the graph, and fails when the program runs.
pub fn fold_constants(graph: &Graph, evaluate: Evaluator<'_>) -> Result<Graph> {
    let folder = Folder { budget: LITERAL_BUDGET, has_literals: true };
    let mut literals = Literals { graph, evaluate, folder, known: vec![None; graph.value_count()] };
    let (mut rewriter, mut is_deferred) = (Rewriter::new(graph), vec![false; graph.value_count()]);
    for node in graph.nodes() {
        let is_constant = |input: &ValueId| is_deferred[input.index()] || literals.known[input.index()].is_some();
        let mut results = None;
        if let NodeKind::Op(op) = &node.kind
            && op.effect() == Effect::Pure
            && node.inputs.iter().all(is_constant)
        {
            // These nodes take less room than their results. So they stay, and are computed only for a reader.
            match matches!(op, Op::Full { .. } | Op::Iota { .. } | Op::Broadcast(_)) {
                true => is_deferred[node.outputs[0].index()] = true,
                false => results = literals.compute(node, REACH),
            }
        }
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

/// The values of a graph that have been computed so far.
struct Literals<'a> {
    graph: &'a Graph,
    evaluate: Evaluator<'a>,
    folder: Folder,
    known: Vec<Option<Literal>>,
}

impl Literals<'_> {
    /// Computes a node, after its deferred operands. `reach` bounds the depth of that recursion.
    fn compute(&mut self, node: &Node, reach: usize) -> Option<Outputs<Literal>> {
        let (graph, NodeKind::Op(op)) = (self.graph, &node.kind) else { return None };
        let results = if let Op::Constant(literal) = op {
            Outputs::from_buf([literal.clone()])
        } else {
            let operand = |&input: &ValueId| {
                let known = self.known[input.index()].clone();
                known.or_else(|| self.compute(graph.term(input).node()?, reach.checked_sub(1)?)?.pop())
            };
            let operands = node.inputs.iter().map(operand).collect::<Option<Few<_>>>()?;
            let types = self.folder.admit(op, &operands.iter().map(Literal::ty).collect::<Few<_>>())?;
            (self.evaluate)(op, &Few::from_iter(&operands), &Few::from_iter(&types)).ok()?
        };
        node.outputs.iter().zip(&results).for_each(|(output, it)| self.known[output.index()] = Some(it.clone()));
        Some(results)
    }
}

/// A literal with one value everywhere becomes `Full`, which other passes can see through.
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
