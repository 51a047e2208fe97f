//! What each pass changes, and what it must leave. These tests compare graphs and run nothing; the tests in
//! `crates/cpu/tests/optimized` check that the values stay the same.

mod clean_up;
mod folding;
mod matcher;
mod products;

use pelton_compiler::remove_dead_code;
use pelton_ir::{BinaryOp, DType, Graph, GraphBuilder, NodeKind, Op, Result, Shape, TensorType, ValueId};

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);

struct Sketch(GraphBuilder);

impl Sketch {
    fn op(&mut self, op: impl Into<Op>, inputs: &[ValueId]) -> ValueId {
        self.0.push(NodeKind::Op(op.into()), inputs).unwrap()[0]
    }

    /// Applies the operations one after the other.
    fn chain(&mut self, x: ValueId, ops: impl IntoIterator<Item = Op>) -> ValueId {
        ops.into_iter().fold(x, |x, op| self.op(op, &[x]))
    }

    fn number(&mut self, value: f64) -> ValueId {
        self.op(Op::Full { value: value.into(), ty: TensorType::scalar(DType::F32) }, &[])
    }
}

fn shape(sizes: &[usize]) -> Shape {
    sizes.iter().copied().collect()
}

fn reshape(sizes: &[usize]) -> Op {
    Op::Reshape(shape(sizes))
}

fn transpose() -> Op {
    Op::Permute([1, 0].into_iter().collect())
}

/// A graph with float32 inputs of these shapes.
fn graph(inputs: &[&[usize]], body: impl FnOnce(&mut Sketch, &[ValueId]) -> Vec<ValueId>) -> Graph {
    let mut sketch = Sketch(GraphBuilder::default());
    let inputs: Vec<_> = inputs.iter().map(|sizes| sketch.0.input(TensorType::new(DType::F32, shape(sizes)))).collect();
    let outputs = body(&mut sketch, &inputs);
    sketch.0.finish(&outputs)
}

/// The names of the live nodes after a pass, in order.
fn after(pass: impl Fn(&Graph) -> Result<Graph>, graph: &Graph) -> String {
    let graph = remove_dead_code(&pass(graph).unwrap()).unwrap();
    graph.nodes().iter().map(|node| node.kind.name()).collect::<Vec<_>>().join(" ")
}
