//! Runs a graph node by node, binding its symbolic sizes on the way.

use std::sync::Arc;

use pelton_device::{Device, Program, Value};
use pelton_ir::{Bindings, DType, Graph, ListOp, NodeKind, Op, Result, TensorType, Type, bail, ensure, error};

use crate::device::Cpu;
use crate::view::View;

pub(crate) struct Interpreter {
    graph: Arc<Graph>,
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
        Self { graph }
    }

    /// A symbol is bound by the first input size that is that symbol alone; all other sizes must then agree.
    fn bind(&self, inputs: &[Value]) -> Result<Bindings> {
        let declared = self.graph.inputs().iter().map(|&input| self.graph.type_of(input).tensor());
        let declared = declared.collect::<Result<Vec<_>>>()?;
        ensure!(declared.len() == inputs.len(), Value, "needs {} inputs, not {}", declared.len(), inputs.len());
        let mut bindings = Bindings::new();
        for (ty, input) in declared.iter().zip(inputs) {
            for (size, given) in ty.shape.iter().zip(input.ty.shape.iter()) {
                if let (Some(symbol), Some(value)) = (size.as_symbol(), given.constant()) {
                    bindings.entry(symbol.clone()).or_insert(value);
                }
            }
        }
        for (position, (ty, input)) in declared.iter().zip(inputs).enumerate() {
            let bound = ty.bind(&bindings);
            ensure!(bound == input.ty, Value, "input {position} must be {bound}, not {}", input.ty);
        }
        Ok(bindings)
    }
}

impl Program for Interpreter {
    fn run(&self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let bindings = self.bind(&inputs)?;
        let outputs = evaluate(&self.graph, inputs.into_iter().map(Item::Tensor).collect(), bindings)?;
        outputs.into_iter().map(Item::into_tensor).collect()
    }
}

fn evaluate(graph: &Graph, inputs: Vec<Item>, mut bindings: Bindings) -> Result<Vec<Item>> {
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
        let results = step(&node.kind, operands, &mut bindings)?;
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

fn step(kind: &NodeKind, mut operands: Vec<Item>, bindings: &mut Bindings) -> Result<Vec<Item>> {
    match kind {
        NodeKind::Op(op) => primitive(&op.bind(bindings), operands),
        NodeKind::Cond { if_true, if_false } => {
            let branch = if operands.remove(0).number::<u8>()? != 0 { if_true } else { if_false };
            evaluate(branch, operands, bindings.clone())
        }
        NodeKind::Loop { condition, body } => {
            let captures = operands.split_off(body.outputs().len());
            let with_captures = |state: Vec<Item>| state.into_iter().chain(captures.iter().cloned()).collect();
            let mut state = operands;
            while evaluate(condition, with_captures(state.clone()), bindings.clone())?[0].number::<u8>()? != 0 {
                state = evaluate(body, with_captures(state), bindings.clone())?;
            }
            Ok(state)
        }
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
