//! A divided program as text, for people. A name such as `$3` stands for one value on one device.

use pelton_ir::NodeKind;

use super::run::{Divided, Kernel};
use crate::{Definition, Schedule, Use, Work};

/// `device` gives the name of the device of each input.
pub(super) fn describe<'a>(schedule: &Schedule<Divided>, device: &dyn Fn(usize) -> &'a str) -> String {
    // Slots are used again, so values are numbered as they are defined. `names` holds the name of each slot's value.
    let (mut names, mut numbers) = (vec![String::new(); schedule.slot_count], 0..);
    let mut define = |names: &mut [String], values: &[Definition]| -> Vec<_> {
        let defined = values.iter().zip(&mut numbers).map(|(value, number)| (value.slot, format!("${number}")));
        let remember = |(slot, name): (Option<u32>, String)| {
            slot.inspect(|&slot| names[slot as usize].clone_from(&name));
            name
        };
        defined.map(remember).collect()
    };
    let read = |names: &[String], values: &[Use]| {
        values.iter().map(|value| names[value.slot as usize].as_str()).collect::<Vec<_>>().join(", ")
    };
    let declared = define(&mut names, &schedule.inputs).into_iter().zip(&schedule.inputs).enumerate();
    let declared = declared.map(|(at, (name, input))| {
        let ty = &schedule.stages[0].types[input.ty as usize];
        format!("{name}: {}{ty} on {}", if input.is_list { "list of " } else { "" }, device(at))
    });
    let mut text = format!("plan({})\n", declared.collect::<Vec<_>>().join(", "));
    for step in schedule.stages.iter().flat_map(|stage| &stage.steps) {
        let (operands, device) = (read(&names, &step.operands), step.place.member().name.as_str());
        let mut results = define(&mut names, &step.results).join(", ");
        let mut inside: String =
            step.work.regions().into_iter().flatten().map(|it| describe(it, &|_| device)).collect();
        let name = match &step.work {
            Work::Kernel(Kernel::Segment(segment)) => {
                inside = segment.program.text();
                "run"
            }
            Work::Kernel(Kernel::Constant(_)) => "constant",
            Work::Kernel(Kernel::Copy { .. }) => "copy",
            Work::Kernel(Kernel::Collective(_)) => "collective",
            Work::Cond(_) => "cond",
            Work::Loop(_) => "loop",
            Work::List(op) => NodeKind::List(op.clone()).name(),
            Work::Measure(symbol) => {
                results = symbol.to_string();
                "measure"
            }
        };
        text += &format!("  {results} = {name}({operands}) on {device}\n");
        text.extend(inside.lines().map(|line| format!("    {line}\n")));
    }
    text + &format!("  return {}\n", read(&names, &schedule.outputs))
}
