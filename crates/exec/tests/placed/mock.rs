//! Devices that compute on int64 with a few operations, know no control flow, and log what they are asked to do.

use std::any::Any;
use std::sync::{Arc, Mutex};

use pelton_compiler::specialize;
use pelton_device::{BoundProgram, Buffer, Device, DeviceHandle, Host, Program, Value};
use pelton_ir::{BinaryOp, Bindings, CompareOp, DType, Graph, NodeKind, Op, Result, Scalar, TensorType};

pub struct Numbers {
    pub device: &'static str,
    pub values: Vec<i64>,
}

impl Buffer for Numbers {}

pub fn numbers(buffer: &dyn Buffer) -> &Numbers {
    (buffer as &dyn Any).downcast_ref().unwrap()
}

#[derive(Clone)]
pub struct Mock {
    name: &'static str,
    log: Arc<Mutex<Vec<&'static str>>>,
}

impl Mock {
    /// The one that is called "cpu" is the host. Only the host can multiply.
    pub fn new(name: &'static str) -> Self {
        Self { name, log: Arc::default() }
    }

    pub fn handle(&self) -> DeviceHandle {
        DeviceHandle::new(self.name.into(), Arc::new(self.clone()))
    }

    pub fn buffer(&self, values: &[i64]) -> Arc<dyn Buffer> {
        Arc::new(Numbers { device: self.name, values: values.to_vec() })
    }

    /// How often the device has been asked for this.
    pub fn count(&self, call: &str) -> usize {
        self.log.lock().unwrap().iter().filter(|&&logged| logged == call).count()
    }

    fn note(&self, call: &'static str) {
        self.log.lock().unwrap().push(call);
    }

    fn read(&self, buffer: &dyn Buffer) -> Vec<i64> {
        assert_eq!(numbers(buffer).device, self.name, "a buffer reached another device without a copy");
        numbers(buffer).values.clone()
    }
}

impl Device for Mock {
    fn is_host(&self) -> bool {
        self.name == "cpu"
    }

    fn upload(&self, ty: &TensorType, bytes: &[u8]) -> Result<Arc<dyn Buffer>> {
        self.note("upload");
        let element =
            |it: &[u8]| if ty.dtype == DType::Bool { it[0].into() } else { i64::from_ne_bytes(it.try_into().unwrap()) };
        Ok(self.buffer(&bytes.chunks(ty.dtype.bytes()).map(element).collect::<Vec<_>>()))
    }

    fn download(&self, buffer: &dyn Buffer, bytes: &mut [u8]) -> Result<()> {
        self.note("download");
        match &self.read(buffer)[..] {
            [flag] if bytes.len() == 1 => bytes[0] = *flag as u8,
            values => bytes.copy_from_slice(&values.iter().flat_map(|value| value.to_ne_bytes()).collect::<Vec<_>>()),
        }
        Ok(())
    }

    fn supports(&self, node: &Graph) -> Result<bool> {
        Ok(self.is_host() || node.nodes()[0].kind != NodeKind::Op(Op::Binary(BinaryOp::Mul)))
    }

    fn compile(&self, graph: Arc<Graph>) -> Result<Arc<dyn Program>> {
        self.note("compile");
        Ok(Arc::new(Compiled { device: self.clone(), graph }))
    }
}

struct Compiled {
    device: Mock,
    graph: Arc<Graph>,
}

impl Program for Compiled {
    fn text(&self) -> String {
        self.graph.nodes().iter().map(|node| node.kind.name()).collect::<Vec<_>>().join(" ")
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        self.device.note("bind");
        Ok(Arc::new(Self { device: self.device.clone(), graph: specialize(&self.graph, bindings)?.into() }))
    }
}

impl BoundProgram for Compiled {
    fn nanoseconds(&self) -> usize {
        0
    }

    fn run(&self, inputs: &mut [Arc<dyn Buffer>], _: &dyn Host) -> Result<Vec<Value>> {
        let (graph, mut values) = (&self.graph, vec![Vec::new(); self.graph.value_count()]);
        for (input, buffer) in graph.inputs().iter().zip(inputs) {
            self.device.note(if Arc::get_mut(buffer).is_some() { "donated" } else { "lent" });
            values[input.index()] = self.device.read(&**buffer);
        }
        for node in graph.nodes() {
            let operands: Vec<&[i64]> = node.inputs.iter().map(|input| &values[input.index()][..]).collect();
            let pairs = |f: fn(i64, i64) -> i64| {
                operands[0].iter().zip(operands[1].iter().cycle()).map(|(&a, &b)| f(a, b)).collect()
            };
            values[node.outputs[0].index()] = match &node.kind {
                NodeKind::Op(Op::Full { value: Scalar::Int(value), .. }) => vec![*value as i64],
                NodeKind::Op(Op::Iota { len }) => (0..len.constant().unwrap()).collect(),
                NodeKind::Op(Op::Binary(BinaryOp::Add)) => pairs(|a, b| a + b),
                NodeKind::Op(Op::Binary(BinaryOp::Mul)) => pairs(|a, b| a * b),
                NodeKind::Op(Op::Compare(CompareOp::Gt)) => pairs(|a, b| (a > b).into()),
                NodeKind::Op(Op::Reshape(_) | Op::Concat { .. }) => operands.concat(),
                other => panic!("a device was given {}", other.name()),
            };
        }
        let value = |&output| {
            let ty = graph.type_of(output).tensor()?.clone();
            Ok(Value { ty, buffer: self.device.buffer(&values[output.index()]) })
        };
        graph.outputs().iter().map(value).collect()
    }
}
