//! Short ways to build and run graphs of int64.

#![allow(dead_code, reason = "each test file uses some")]

use std::sync::Arc;

use pelton_device::{BoundProgram, Buffer, Device, Program, Value};
use pelton_ir::{
    Axes, Bindings, DType, Graph, GraphBuilder, NodeKind, Op, Reduction, Size, Symbol, TensorType, Type, ValueId,
};

pub fn number() -> TensorType {
    TensorType::scalar(DType::I64)
}

pub fn vector(len: impl Into<Size>) -> TensorType {
    TensorType::new(DType::I64, [len])
}

pub fn with_n(n: i64) -> Bindings {
    [(Symbol::new("n"), n)].into()
}

pub fn graph(inputs: &[Type], body: impl FnOnce(&mut GraphBuilder, &[ValueId]) -> Vec<ValueId>) -> Arc<Graph> {
    let mut builder = GraphBuilder::default();
    let inputs: Vec<_> = inputs.iter().map(|ty| builder.input(ty.clone())).collect();
    let outputs = body(&mut builder, &inputs);
    Arc::new(builder.finish(&outputs))
}

pub fn node(builder: &mut GraphBuilder, kind: NodeKind, inputs: &[ValueId]) -> ValueId {
    builder.push(kind, inputs).unwrap()[0]
}

pub fn op(builder: &mut GraphBuilder, op: Op, inputs: &[ValueId]) -> ValueId {
    node(builder, NodeKind::Op(op), inputs)
}

pub fn full(builder: &mut GraphBuilder, value: i64) -> ValueId {
    op(builder, Op::Full { value: value.into(), ty: number() }, &[])
}

pub fn with_constant(builder: &mut GraphBuilder, binary: Op, x: ValueId, value: i64) -> ValueId {
    let constant = full(builder, value);
    op(builder, binary, &[x, constant])
}

pub fn reduce(reduction: Reduction) -> Op {
    Op::Reduce { reduction, axes: Axes::one(0), keep_dims: false }
}

pub fn sum(builder: &mut GraphBuilder, x: ValueId) -> ValueId {
    op(builder, reduce(Reduction::Sum), &[x])
}

pub fn cpu() -> Arc<dyn Device> {
    pelton_cpu::host().unwrap().device()
}

pub fn compile(graph: Arc<Graph>) -> Arc<dyn Program> {
    cpu().compile(graph).unwrap()
}

pub fn bind(graph: Arc<Graph>) -> Arc<dyn BoundProgram> {
    compile(graph).bind(&Bindings::new()).unwrap()
}

pub fn upload(numbers: &[i64]) -> Arc<dyn Buffer> {
    cpu().upload(&vector(numbers.len()), bytemuck::cast_slice(numbers)).unwrap()
}

pub fn read(buffer: &Arc<dyn Buffer>, len: usize) -> Vec<i64> {
    let mut numbers = vec![0; len];
    cpu().download(&**buffer, bytemuck::cast_slice_mut(&mut numbers)).unwrap();
    numbers
}

pub fn download(value: &Value) -> Vec<i64> {
    read(&value.buffer, value.ty.known_elements())
}
