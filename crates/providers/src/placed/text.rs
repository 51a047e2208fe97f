//! A plan as text, for people. `$3` is a value on one device.

use super::Team;
use super::plan::{PlacedGraph, Work};
use pelton_ir::NodeKind;

pub(super) fn describe(plan: &PlacedGraph, team: &Team) -> String {
    let declared = |slot: usize| {
        let (value, device) = plan.slots[slot];
        format!("${slot}: {} on {}", plan.graph.type_of(value), team.members[device].name)
    };
    let named = |slots: &[usize]| slots.iter().map(|slot| format!("${slot}")).collect::<Vec<_>>().join(", ");
    let inputs: Vec<_> = (0..plan.graph.inputs().len()).map(declared).collect();
    let mut text = format!("plan({})\n", inputs.join(", "));
    for step in &plan.steps {
        let regions = |regions: &[PlacedGraph; 2]| regions.iter().map(|region| describe(region, team)).collect();
        let (name, inside) = match &step.work {
            Work::Segment(segment) => ("run", segment.program.text()),
            Work::Constant(_) => ("constant", String::new()),
            Work::Copy { .. } => ("copy", String::new()),
            Work::Cond(branches) => ("cond", regions(branches)),
            Work::Loop(parts) => ("loop", regions(parts)),
            Work::List(op, ..) => (NodeKind::List(op.clone()).name(), String::new()),
            Work::Measure(_) => ("measure", String::new()),
        };
        let results = match &step.work {
            Work::Measure(symbol) => symbol.to_string(),
            _ => named(&step.results),
        };
        text += &format!("  {results} = {name}({}) on {}\n", named(&step.operands), team.members[step.device].name);
        text.extend(inside.lines().map(|line| format!("    {line}\n")));
    }
    text + &format!("  return {}\n", named(&plan.outputs))
}
