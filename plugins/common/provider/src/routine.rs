//! A plan with its kernels compiled: all that is left for a run is to find buffers.

use std::sync::{Arc, Mutex};

use pelton_ir::Result;
use pelton_planner::{Checks, Command, Layout, Plan, Slots, View, Work};

use crate::context::{Context, Tensor};
use crate::{Backend, Place, lock};

/// Row-major elements in the host's memory, aligned for every dtype.
pub type HostArray = Vec<u64>;
/// Answers the callback with this number: reads the arguments, and fills the results.
pub type Host<'a> = &'a dyn Fn(usize, &[HostArray], &mut [HostArray]) -> Result<()>;

pub struct Routine<B: Backend> {
    slots: Slots,
    /// Of the blocks that the latest run had.
    serials: Mutex<Vec<u64>>,
    stages: Vec<Stage<B>>,
    outputs: Vec<View>,
    checks: Option<Checks>,
    written_bytes: usize,
}

enum Stage<B: Backend> {
    Launches(B::Sequence),
    Verify(Checks),
    Callback { function: usize, arguments: Vec<View>, results: Vec<View> },
}

pub struct Outcome<B: Backend> {
    pub outputs: Vec<Tensor<B>>,
    /// The checks that are still under way, with their record.
    pub flag: Option<(Tensor<B>, Checks)>,
}

impl<B: Backend> Routine<B> {
    pub fn new(context: &Context<B>, plan: Plan, inputs: usize, options: &B::Options) -> Result<Self> {
        let (slots, mut stages, mut written_bytes) = (Slots::new(&plan, inputs), Vec::new(), 0);
        let mut works = Vec::new();
        for step in plan.steps.into_iter().map(Some).chain([None]) {
            let pause = match step {
                Some(Command::Launch(work)) => {
                    works.push(work);
                    continue;
                }
                Some(Command::Verify(checks)) => Some(Stage::Verify(checks)),
                Some(Command::Callback { function, arguments, results }) => {
                    Some(Stage::Callback { function, arguments, results })
                }
                None => None,
            };
            if !works.is_empty() {
                written_bytes += works.iter().map(Work::written_bytes).sum::<usize>();
                stages.push(Stage::Launches(context.backend().prepare(
                    &std::mem::take(&mut works),
                    &slots.of_storage,
                    options,
                )?));
            }
            stages.extend(pause);
        }
        context.pool.counters.plans.add(1);
        let serials = Mutex::new(vec![0; slots.bytes.len() - inputs]);
        Ok(Self { slots, serials, stages, outputs: plan.outputs, checks: plan.checks, written_bytes })
    }

    /// Each input comes with the byte of its block at which its storage begins. It waits only to call the host.
    pub fn run(&self, context: &Context<B>, inputs: &[(&Tensor<B>, usize)], host: Host<'_>) -> Result<Outcome<B>> {
        let own = context.pool.take_all(&self.slots.bytes[inputs.len()..], &mut lock(&self.serials))?;
        let blocks: Vec<_> =
            inputs.iter().map(|(input, start)| (&input.block, *start)).chain(own.iter().map(|it| (it, 0))).collect();
        let places: Vec<_> = blocks.iter().map(|&(block, offset)| Place { buffer: block.buffer(), offset }).collect();
        let tensor = |View { storage, dtype, layout }: &View| {
            let (block, start) = blocks[self.slots.of_storage[*storage]];
            let layout = Layout { offset: layout.offset + (start / dtype.bytes()) as i64, ..layout.clone() };
            Tensor { block: Arc::clone(block), dtype: *dtype, layout }
        };
        for stage in &self.stages {
            match stage {
                Stage::Launches(sequence) => context.backend().run(sequence, &places)?,
                Stage::Verify(checks) => judge(context, &tensor(&checks.record), checks)?,
                Stage::Callback { function, arguments, results } => {
                    let arguments =
                        arguments.iter().map(|it| download(context, &tensor(it))).collect::<Result<Vec<_>>>()?;
                    let results: Vec<_> = results.iter().map(tensor).collect();
                    let mut answers: Vec<_> = results.iter().map(room_for).collect();
                    host(*function, &arguments, &mut answers)?;
                    for (result, answer) in results.iter().zip(&answers) {
                        context.write(result, &bytemuck::cast_slice(answer)[..result.bytes()])?;
                    }
                }
            }
        }
        context.pool.counters.written_bytes.add(self.written_bytes);
        let flag = self.checks.clone().map(|checks| (tensor(&checks.record), checks));
        Ok(Outcome { outputs: self.outputs.iter().map(tensor).collect(), flag })
    }
}

/// Waits for the record of some checks, and gives the first failure.
pub fn judge<B: Backend>(context: &Context<B>, record: &Tensor<B>, checks: &Checks) -> Result<()> {
    checks.judge(bytemuck::cast_slice(&download(context, record)?))
}

fn download<B: Backend>(context: &Context<B>, tensor: &Tensor<B>) -> Result<HostArray> {
    let mut array = room_for(tensor);
    context.read(tensor, &mut bytemuck::cast_slice_mut(&mut array)[..tensor.bytes()]).map(|()| array)
}

fn room_for<B: Backend>(tensor: &Tensor<B>) -> HostArray {
    vec![0; tensor.bytes().div_ceil(size_of::<u64>())]
}
