//! Runs the steps of a plan.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use pelton_device::{Device, Host, Value, transfer};
use pelton_ir::{Bindings, GraphBuilder, ListOp, NodeKind, Op, Result, Size, TensorType, ensure, error};
use pelton_runtime::sync::lock;

use super::plan::{PlacedGraph, PlacedStep, Planner, Replica, Stacker, Work};
use super::{HOST, Report, Team};

#[derive(Clone)]
pub(super) enum Item {
    Tensor(Value),
    List(Arc<Vec<Value>>),
}

impl Item {
    fn tensor(&self) -> &Value {
        match self {
            Self::Tensor(value) => value,
            Self::List(_) => unreachable!("graphs are well typed"),
        }
    }
}

pub(super) struct PlacedRun<'a> {
    pub team: &'a Team,
    pub host: &'a dyn Host,
}

impl PlacedRun<'_> {
    pub fn plan(&self, plan: &PlacedGraph, inputs: Vec<Item>, bindings: &Bindings) -> Result<Vec<Item>> {
        let (mut slots, mut bindings): (Vec<_>, _) = (inputs.into_iter().map(Some).collect(), Cow::Borrowed(bindings));
        slots.resize(plan.slots.len(), None);
        let read = |slots: &[Option<Item>], wanted: &[usize]| -> Vec<_> {
            wanted.iter().map(|&slot| slots[slot].clone().expect("a value lives until its last use")).collect()
        };
        for step in &plan.steps {
            self.host.may_go_on()?;
            let operands = read(&slots, &step.operands);
            step.spent.iter().for_each(|&slot| slots[slot] = None);
            let results = self.step(step, operands, &mut bindings)?;
            step.results.iter().zip(results).for_each(|(&slot, result)| slots[slot] = Some(result));
        }
        Ok(read(&slots, &plan.outputs))
    }

    fn step(&self, step: &PlacedStep, mut operands: Vec<Item>, bindings: &mut Cow<'_, Bindings>) -> Result<Vec<Item>> {
        let device = self.device(step.device);
        Ok(match &step.work {
            Work::Segment(segment) => {
                let mut inputs: Vec<_> = operands.into_iter().map(|operand| operand.tensor().buffer.clone()).collect();
                segment.bind(bindings)?.run(&mut inputs, self.host)?.into_iter().map(Item::Tensor).collect()
            }
            Work::Constant(value) => vec![Item::Tensor(value.clone())],
            Work::Copy { from, latest } => vec![match &operands[0] {
                Item::Tensor(value) => Item::Tensor(copy(value, self.device(*from), device, latest.as_ref())?),
                Item::List(items) => {
                    let copies = items.iter().map(|item| copy(item, self.device(*from), device, None));
                    Item::List(Arc::new(copies.collect::<Result<_>>()?))
                }
            }],
            Work::Cond(branches) => {
                let holds = is_true(&operands.remove(0), device)?;
                self.plan(&branches[usize::from(!holds)], operands, bindings)?
            }
            Work::Loop(regions) => {
                let ([condition, body], captures) = (&**regions, operands.split_off(step.results.len()));
                let with_captures = |mut state: Vec<Item>| {
                    state.extend_from_slice(&captures);
                    state
                };
                while is_true(&self.plan(condition, with_captures(operands.clone()), bindings)?[0], device)? {
                    self.host.may_go_on().and_then(|()| self.host.may_repeat())?;
                    operands = self.plan(body, with_captures(operands), bindings)?;
                }
                operands
            }
            Work::List(op, ty, stacker) => {
                let item = self.list(op, operands, &ty.bind(bindings), step.device, stacker);
                vec![item.map_err(|error| error.within(NodeKind::List(op.clone()).name()))?]
            }
            Work::Measure(symbol) => {
                let count = integer(&operands[0], device)?;
                ensure!(count >= 0, Value, "measure: the size {symbol} cannot be {count}");
                let before = bindings.to_mut().insert(symbol.clone(), count).unwrap_or(count);
                ensure!(before == count, Value, "measure: the size {symbol} is {before}, so it cannot be {count}");
                Vec::new()
            }
        })
    }

    fn list(
        &self,
        op: &ListOp,
        mut operands: Vec<Item>,
        ty: &TensorType,
        on: usize,
        stacker: &Stacker,
    ) -> Result<Item> {
        let device = self.device(on);
        let mut items = match (!operands.is_empty()).then(|| operands.remove(0)) {
            Some(Item::List(items)) => items,
            _ => Arc::default(),
        };
        Ok(match op {
            ListOp::Empty(_) => Item::List(items),
            ListOp::Push => {
                Arc::make_mut(&mut items).push(operands[0].tensor().clone());
                Item::List(items)
            }
            ListOp::Len => upload(ty, &(items.len() as i64).to_ne_bytes(), device).map(Item::Tensor)?,
            ListOp::Get => {
                let position = integer(&operands[0], device)?;
                let item = usize::try_from(position).ok().and_then(|at| items.get(at));
                let item = item.ok_or_else(|| error!(Index, "a list of {} has no item {position}", items.len()))?;
                fitting(item, ty)?
            }
            ListOp::Stack(_) => {
                let (len, item_type) = (&ty.shape[0], TensorType::new(ty.dtype, &ty.shape[1..]));
                ensure!(*len == Size::from(items.len()), Value, "the list has {} items, not {len}", items.len());
                if items.is_empty() {
                    return upload(ty, &[], device).map(Item::Tensor);
                }
                let items = items.iter().map(|item| fitting(item, &item_type)).collect::<Result<_>>()?;
                self.plan(&*self.stacking(ty, on, stacker)?, items, &Bindings::new())?.remove(0)
            }
        })
    }

    /// A concatenation of as many items as `ty` has rows.
    fn stacking(&self, ty: &TensorType, on: usize, stacker: &Stacker) -> Result<Arc<PlacedGraph>> {
        let mut latest = lock(stacker);
        if let Some((_, plan)) = latest.as_ref().filter(|(known, _)| known == ty) {
            return Ok(plan.clone());
        }
        let (mut builder, mut rows) = (GraphBuilder::default(), Vec::new());
        for _ in 0..ty.shape[0].known()? {
            let item = builder.input(TensorType::new(ty.dtype, &ty.shape[1..]));
            rows.extend(builder.push(NodeKind::Op(Op::Reshape(ty.shape.with(0, Size::ONE))), &[item])?);
        }
        let stacked = builder.push(NodeKind::Op(Op::Concat { axis: 0 }), &rows)?;
        let plan = Arc::new(Planner { team: self.team, report: Report::new() }.region(&builder.finish(&stacked), on)?);
        *latest = Some((ty.clone(), plan.clone()));
        Ok(plan)
    }

    fn device(&self, number: usize) -> &dyn Device {
        &*self.team.members[number].device
    }
}

fn copy(value: &Value, from: &dyn Device, to: &dyn Device, latest: Option<&Mutex<Option<Replica>>>) -> Result<Value> {
    let latest = latest.filter(|_| !value.buffer.is_shared());
    let source = Arc::downgrade(&value.buffer);
    let known = latest.and_then(|latest| lock(latest).take_if(|(known, _)| known.ptr_eq(&source)));
    let buffer = known.map_or_else(|| transfer::copy(value, from, to), |(_, buffer)| Ok(buffer))?;
    if let Some(latest) = latest {
        *lock(latest) = Some((source, buffer.clone()));
    }
    Ok(Value { ty: value.ty.clone(), buffer })
}

/// A result must not be memory that another library can change.
pub(super) fn unshared(value: &Value, team: &Team) -> Result<Value> {
    let host = &*team.members[HOST].device;
    upload(&value.ty, &transfer::read(value, host)?, host)
}

fn upload(ty: &TensorType, bytes: &[u8], device: &dyn Device) -> Result<Value> {
    ty.check_bytes(bytes)?;
    Ok(Value { ty: ty.clone(), buffer: device.upload(ty, bytes)? })
}

/// A size that a loop measures can differ from item to item.
fn fitting(item: &Value, ty: &TensorType) -> Result<Item> {
    ensure!(item.ty == *ty, Value, "expected {ty}, not {}", item.ty);
    Ok(Item::Tensor(item.clone()))
}

fn is_true(flag: &Item, device: &dyn Device) -> Result<bool> {
    Ok(transfer::read(flag.tensor(), device)?[0] != 0)
}

fn integer(number: &Item, device: &dyn Device) -> Result<i64> {
    let mut bytes = [0; 8];
    device.download(&*number.tensor().buffer, &mut bytes).map(|()| i64::from_ne_bytes(bytes))
}
