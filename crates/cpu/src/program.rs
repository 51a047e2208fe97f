//! Runs a graph node by node, binding its symbolic sizes on the way.

use std::sync::Arc;

use pelton_device::{BoundProgram, Buffer, Device, Host, Program, Value};
use pelton_ir::{Bindings, DType, Graph, ListOp, NodeKind, Op, Result, TensorType, Type, bail, ensure, error};

use crate::device::Cpu;
use crate::view::View;

#[derive(Clone)]
pub(crate) struct Interpreter {
    graph: Arc<Graph>,
    bindings: Bindings,
}

#[derive(Clone)]
enum Item {
    Tensor(Value),
    List(Arc<Vec<Value>>),
}

impl Item {
    fn into_tensor(self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(value),
            Self::List(_) => bail!(Unsupported, "a program can return only tensors, not a list"),
        }
    }

    fn number<T: bytemuck::Pod>(&self) -> Result<T> {
        Ok(View::of(&*self.clone().into_tensor()?.buffer).data()[0])
    }
}

impl Interpreter {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self { graph, bindings: Bindings::new() }
    }
}

impl Program for Interpreter {
    fn text(&self) -> String {
        self.graph.to_string()
    }

    fn bind(&self, bindings: &Bindings) -> Result<Arc<dyn BoundProgram>> {
        Ok(Arc::new(Self { graph: self.graph.clone(), bindings: bindings.clone() }))
    }
}

impl BoundProgram for Interpreter {
    fn nanoseconds(&self) -> usize {
        usize::MAX
    }

    fn run(&self, inputs: &mut [Arc<dyn Buffer>], host: &dyn Host) -> Result<Vec<Value>> {
        inputs.iter().for_each(|input| View::of(&**input).expect_reuse());
        let item = |(&input, buffer): (_, &Arc<dyn Buffer>)| {
            let ty = self.graph.type_of(input).tensor()?.bind(&self.bindings);
            Ok(Item::Tensor(Value { ty, buffer: buffer.clone() }))
        };
        let inputs = self.graph.inputs().iter().zip(&*inputs).map(item).collect::<Result<_>>()?;
        evaluate(&self.graph, inputs, self.bindings.clone(), host)?.into_iter().map(Item::into_tensor).collect()
    }
}

fn evaluate(graph: &Graph, inputs: Vec<Item>, mut bindings: Bindings, host: &dyn Host) -> Result<Vec<Item>> {
    let last_uses = graph.last_uses();
    let mut items: Vec<Option<Item>> = vec![None; graph.value_count()];
    graph.inputs().iter().zip(inputs).for_each(|(value, item)| items[value.index()] = Some(item));
    let read = |items: &[Option<Item>], values: &[pelton_ir::ValueId]| -> Vec<Item> {
        values.iter().map(|value| items[value.index()].clone().expect("defined before its uses")).collect()
    };
    for (position, node) in graph.nodes().iter().enumerate() {
        let operands = read(&items, &node.inputs);
        // Letting go first makes an operand's last use a gift.
        for value in node.inputs.iter().filter(|value| last_uses[value.index()] == Some(position)) {
            items[value.index()] = None;
        }
        let results = step(&node.kind, operands, &mut bindings, host)?;
        for (value, item) in node.outputs.iter().zip(results) {
            items[value.index()] = last_uses[value.index()].map(|_| item);
            check_declared(graph.type_of(*value), items[value.index()].as_ref(), &bindings)?;
        }
    }
    Ok(read(&items, graph.outputs()))
}

/// What was assumed of symbolic sizes when the graph was built must hold now.
fn check_declared(declared: &Type, item: Option<&Item>, bindings: &Bindings) -> Result<()> {
    if let (Type::Tensor(declared), Some(Item::Tensor(value))) = (declared, item) {
        ensure!(declared.bind(bindings) == value.ty, Value, "a value declared as {declared} came out as {}", value.ty);
    }
    Ok(())
}

fn step(kind: &NodeKind, mut operands: Vec<Item>, bindings: &mut Bindings, host: &dyn Host) -> Result<Vec<Item>> {
    match kind {
        NodeKind::Op(op) => primitive(&op.bind(bindings), operands),
        NodeKind::Cond { if_true, if_false } => {
            let branch = if operands.remove(0).number::<u8>()? != 0 { if_true } else { if_false };
            evaluate(branch, operands, bindings.clone(), host)
        }
        NodeKind::Loop { condition, body } => {
            let captures = operands.split_off(body.outputs().len());
            let with_captures = |state: Vec<Item>| state.into_iter().chain(captures.iter().cloned()).collect();
            let mut state = operands;
            while evaluate(condition, with_captures(state.clone()), bindings.clone(), host)?[0].number::<u8>()? != 0 {
                state = evaluate(body, with_captures(state), bindings.clone(), host)?;
            }
            Ok(state)
        }
        NodeKind::Callback { function, results } => {
            let arguments = operands.into_iter().map(Item::into_tensor).collect::<Result<_>>()?;
            let results: Vec<_> = results.iter().map(|ty| ty.bind(bindings)).collect();
            Ok(host.call(*function, arguments, &results)?.into_iter().map(Item::Tensor).collect())
        }
        NodeKind::List(ListOp::Stack(_)) => bail!(Unsupported, "cannot stack a list"),
        NodeKind::List(op) => Ok(vec![list(op, operands)?]),
        NodeKind::Measure(symbol) => {
            let count = operands[0].number::<i64>()?;
            ensure!(count >= 0, Value, "the size {symbol} cannot be {count}");
            bindings.insert(symbol.clone(), count);
            Ok(Vec::new())
        }
    }
}

fn primitive(op: &Op, operands: Vec<Item>) -> Result<Vec<Item>> {
    let operands = operands.into_iter().map(Item::into_tensor).collect::<Result<Vec<_>>>()?;
    let types = op.infer(&operands.iter().map(|operand| &operand.ty).collect::<Vec<_>>())?;
    types.iter().flat_map(|ty| ty.shape.iter()).try_for_each(|size| size.known().map(drop))?;
    let mut buffers: Vec<_> = operands.into_iter().map(|operand| operand.buffer).collect();
    let results = Cpu.execute(op, &mut buffers, &types.iter().collect::<Vec<_>>())?;
    Ok(types.into_iter().zip(results).map(|(ty, buffer)| Item::Tensor(Value { ty, buffer })).collect())
}

fn list(op: &ListOp, operands: Vec<Item>) -> Result<Item> {
    let mut operands = operands.into_iter();
    Ok(match (op, operands.next(), operands.next()) {
        (ListOp::Push, Some(Item::List(mut list)), Some(item)) => {
            Arc::make_mut(&mut list).push(item.into_tensor()?);
            Item::List(list)
        }
        (ListOp::Get, Some(Item::List(list)), Some(position)) => {
            let position = position.number::<i64>()?;
            let item = usize::try_from(position).ok().and_then(|at| list.get(at).cloned());
            Item::Tensor(item.ok_or_else(|| error!(Index, "a list of {} has no item {position}", list.len()))?)
        }
        (ListOp::Len, Some(Item::List(list)), _) => {
            let ty = TensorType::scalar(DType::I64);
            Item::Tensor(Value { buffer: Cpu.upload(&ty, &(list.len() as i64).to_ne_bytes())?, ty })
        }
        _ => Item::List(Arc::default()),
    })
}
