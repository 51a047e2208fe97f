//! Compiled graphs give what their nodes give when they are run one by one.

mod loops;
mod passes;
mod products;
mod random;

use std::sync::Arc;

use pelton_device::{Buffer, Device, Input, Value};
use pelton_ir::{Bindings, DType, Graph, GraphBuilder, NodeKind, Op, TensorType, ValueId};

/// SplitMix64.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Multiples of 1/8, among which zeros of both signs are common. The special ones are not finite, or huge, or tiny.
    fn number(&mut self, has_specials: bool) -> f64 {
        match self.below(32) {
            0 if has_specials => self.pick(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]),
            1 if has_specials => self.pick(&[3e38, -3e38, 1e20, -1e9, 65504.0, 1e300, 1e-40, -1e-7]),
            0..4 => self.pick(&[0.0, -0.0]),
            _ => self.below(49) as f64 / 8.0 - 3.0,
        }
    }
}

fn cpu() -> Arc<dyn Device> {
    pelton_cpu::host().unwrap().device()
}

fn apply(builder: &mut GraphBuilder, op: impl Into<Op>, inputs: &[ValueId]) -> ValueId {
    builder.push(NodeKind::Op(op.into()), inputs).unwrap()[0]
}

fn execute(op: &Op, operands: &[&Value]) -> Vec<Value> {
    let types = op.infer(&operands.iter().map(|operand| &operand.ty).collect::<Vec<_>>()).unwrap();
    let mut buffers: Vec<_> = operands.iter().map(|operand| operand.buffer.clone()).collect();
    let results = cpu().execute(op, &Input::offered(&mut buffers), &types.iter().collect::<Vec<_>>()).unwrap();
    types.into_iter().zip(results).map(|(ty, buffer)| Value { ty, buffer }).collect()
}

fn tensor(ty: &TensorType, mut element: impl FnMut() -> f64) -> Value {
    let bytes: Vec<_> = (0..ty.known_elements()).flat_map(|_| element().to_ne_bytes()).collect();
    let wide = TensorType::new(DType::F64, ty.shape.clone());
    execute(&Op::Cast(ty.dtype), &[&Value { buffer: cpu().upload(&wide, &bytes).unwrap(), ty: wide }]).remove(0)
}

fn elements(value: &Value) -> Vec<f64> {
    let mut elements = vec![0.0; value.ty.known_elements()];
    let wide = execute(&Op::Cast(DType::F64), &[value]).remove(0);
    cpu().download(&*wide.buffer, bytemuck::cast_slice_mut(&mut elements)).unwrap();
    elements
}

fn one_by_one(graph: &Graph, bindings: &Bindings, inputs: &[Value]) -> Vec<Value> {
    let mut values = vec![None; graph.value_count()];
    graph.inputs().iter().zip(inputs).for_each(|(id, input)| values[id.index()] = Some(input.clone()));
    for node in graph.nodes() {
        let NodeKind::Op(op) = &node.kind else { panic!("these graphs have only operations") };
        let operands: Vec<_> = node.inputs.iter().map(|id| values[id.index()].as_ref().unwrap()).collect();
        let results = execute(&op.bind(bindings), &operands);
        node.outputs.iter().zip(results).for_each(|(id, result)| values[id.index()] = Some(result));
    }
    graph.outputs().iter().map(|id| values[id.index()].clone().unwrap()).collect()
}

/// Compares every bit but those within a NaN, with the inputs lent and then given away. Gives the optimized text.
fn assert_unchanged(graph: Graph, bindings: &[Bindings], mut element: impl FnMut() -> f64) -> String {
    let graph = Arc::new(graph);
    let program = cpu().compile(graph.clone()).unwrap();
    for bindings in bindings {
        let input = |&id| tensor(&graph.type_of(id).tensor().unwrap().bind(bindings), &mut element);
        let inputs: Vec<_> = graph.inputs().iter().map(input).collect();
        let expected = one_by_one(&graph, bindings, &inputs);
        let expected: Vec<_> = expected.into_iter().map(|value| (elements(&value), value.ty)).collect();
        let bound = program.bind(bindings).unwrap();
        let check = |mut buffers: Vec<Arc<dyn Buffer>>| {
            for (output, (found, (expected, ty))) in
                bound.run(&mut buffers, &()).unwrap().iter().zip(&expected).enumerate()
            {
                assert_eq!(found.ty, *ty);
                let differs = |(a, b): &(f64, &f64)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
                let difference = elements(found).into_iter().zip(expected).find(differs);
                assert_eq!(difference, None, "output {output} at {bindings:?} of\n{graph}\n{}", program.text());
            }
        };
        check(inputs.iter().map(|input| input.buffer.clone()).collect());
        check(inputs.into_iter().map(|input| input.buffer).collect());
    }
    program.text()
}
