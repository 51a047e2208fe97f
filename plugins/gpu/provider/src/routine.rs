//! A plan with its pipelines compiled and its parameters on the device: all that is left for a run is to bind buffers.

use std::sync::Arc;

use pelton_gpu_generator::kernel::Kernel;
use pelton_gpu_generator::wgsl::{Binding, Dispatch, Limits, PARAMETER_BYTES, Shader};
use pelton_gpu_generator::{Check, Command, KernelPlan, StorageId, View};
use pelton_ir::Result;
use wgpu::{BindGroupDescriptor, BindGroupEntry, BindingResource, BufferBinding, BufferSize, BufferUsages};

use crate::adapters::ALIGNMENT;
use crate::batches;
use crate::context::{Context, Tensor};
use crate::pipelines::Pipeline;
use crate::pool::Block;

/// Row-major elements in the host's memory, aligned for every dtype.
pub type HostArray = Vec<u64>;
/// Answers the callback with this number: reads the arguments, and fills the results.
pub type Host<'a> = &'a dyn Fn(usize, &[HostArray], &mut [HostArray]) -> Result<()>;

pub struct Routine {
    storage_bytes: Vec<usize>,
    /// Each with the storages that are not needed after it.
    steps: Vec<(Command<Launch>, Vec<StorageId>)>,
    outputs: Vec<View>,
    /// The blocks of all dispatches, if there are any. Each is bound together with the start of those that follow.
    parameters: Option<wgpu::Buffer>,
}

struct Launch {
    pipeline: Arc<Pipeline>,
    bindings: Vec<Binding>,
    /// Each with the offset of its parameters.
    dispatches: Vec<(Dispatch, usize)>,
}

impl Routine {
    pub fn new(context: &Context, plan: KernelPlan, limits: &Limits) -> Result<Self> {
        let (releases, mut parameters) = (plan.releases(), Vec::<u8>::new());
        let mut compile = |kernel: &Kernel| {
            let Shader { source, bindings, dispatches } = Shader::new(kernel, limits)?;
            let pipeline =
                context.pipelines.get_or_make(source, |source| Pipeline::compile(&context.gpu, source, &bindings))?;
            let place = |mut dispatch: Dispatch| {
                let offset = parameters.len().next_multiple_of(ALIGNMENT);
                parameters.resize(offset, 0);
                parameters.extend(bytemuck::cast_slice(&std::mem::take(&mut dispatch.parameters)));
                (dispatch, offset)
            };
            Ok(Launch { pipeline, bindings, dispatches: dispatches.into_iter().map(place).collect() })
        };
        let steps = plan.steps.into_iter().map(|step| step.compile(&mut compile)).collect::<Result<Vec<_>>>()?;
        let parameters = (!parameters.is_empty()).then(|| {
            parameters.resize(parameters.len() + PARAMETER_BYTES, 0);
            context.gpu.buffer_of(&parameters, BufferUsages::UNIFORM)
        });
        Ok(Self {
            storage_bytes: plan.storage_bytes,
            steps: steps.into_iter().zip(releases).collect(),
            outputs: plan.outputs,
            parameters: parameters.transpose()?,
        })
    }

    /// Records its commands. It waits only to verify checks, or to call the host.
    pub fn run(&self, context: &Context, inputs: &[&Tensor], host: Host<'_>) -> Result<Vec<Tensor>> {
        let mut blocks: Vec<_> = inputs.iter().map(|input| Some(Arc::clone(&input.block))).collect();
        blocks.resize(self.storage_bytes.len(), None);
        let mut run = RoutineRun { routine: self, context, blocks };
        for (step, releases) in &self.steps {
            match step {
                Command::Launch(launch) => run.launch(launch)?,
                Command::Verify { record, checks } => run.verify(record, checks)?,
                Command::Callback { function, arguments, results } => run.call(host, *function, arguments, results)?,
            }
            releases.iter().for_each(|&storage| run.blocks[storage] = None);
        }
        self.outputs.iter().map(|output| run.tensor(output)).collect()
    }
}

struct RoutineRun<'a> {
    routine: &'a Routine,
    context: &'a Context,
    /// A storage has a block from its first use to its last.
    blocks: Vec<Option<Arc<Block>>>,
}

impl RoutineRun<'_> {
    fn block(&mut self, storage: StorageId) -> Result<Arc<Block>> {
        let block = match self.blocks[storage].take() {
            Some(block) => block,
            None => self.context.allocate(self.routine.storage_bytes[storage])?,
        };
        Ok(Arc::clone(self.blocks[storage].insert(block)))
    }

    fn tensor(&mut self, view: &View) -> Result<Tensor> {
        Ok(Tensor { block: self.block(view.storage)?, dtype: view.dtype, layout: view.layout.clone() })
    }

    fn launch(&mut self, Launch { pipeline, bindings, dispatches }: &Launch) -> Result<()> {
        let blocks = bindings.iter().map(|binding| self.block(binding.storage)).collect::<Result<Vec<_>>>()?;
        let parameters = self.routine.parameters.as_ref().expect("a dispatch has parameters");
        for &(Dispatch { workgroups, work, .. }, offset) in dispatches {
            let windows = blocks.iter().zip(bindings).map(|(block, binding)| (&block.buffer, binding.bytes.clone()));
            let ranges = [(parameters, offset..offset + PARAMETER_BYTES)].into_iter().chain(windows);
            let entries = ranges.zip(0..).map(|((buffer, bytes), binding)| {
                let (offset, size) = (bytes.start as u64, BufferSize::new(bytes.len() as u64));
                BindGroupEntry { binding, resource: BindingResource::Buffer(BufferBinding { buffer, offset, size }) }
            });
            let group =
                BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries.collect::<Vec<_>>() };
            let bindings = self.context.gpu.attempt(|device| device.create_bind_group(&group))?;
            let dispatch = batches::Command::Dispatch { pipeline: Arc::clone(pipeline), bindings, workgroups, work };
            self.context.batches.record(dispatch)?;
        }
        Ok(())
    }

    fn verify(&mut self, record: &View, checks: &[Check]) -> Result<()> {
        let record = self.download(record)?;
        checks.iter().zip(bytemuck::cast_slice(&record)).try_for_each(|(check, &row)| check.judge(row))
    }

    fn call(&mut self, host: Host<'_>, function: usize, arguments: &[View], results: &[View]) -> Result<()> {
        let arguments = arguments.iter().map(|argument| self.download(argument)).collect::<Result<Vec<_>>>()?;
        let results = results.iter().map(|result| self.tensor(result)).collect::<Result<Vec<_>>>()?;
        let mut answers: Vec<_> = results.iter().map(room_for).collect();
        host(function, &arguments, &mut answers)?;
        let upload = |(result, answer): (&Tensor, &HostArray)| {
            self.context.write(result, &bytemuck::cast_slice(answer)[..result.host_bytes()])
        };
        results.iter().zip(&answers).try_for_each(upload)
    }

    fn download(&mut self, view: &View) -> Result<HostArray> {
        let tensor = self.tensor(view)?;
        let mut array = room_for(&tensor);
        self.context.read(&tensor, &mut bytemuck::cast_slice_mut(&mut array)[..tensor.host_bytes()])?;
        Ok(array)
    }
}

fn room_for(tensor: &Tensor) -> HostArray {
    vec![0; tensor.host_bytes().div_ceil(size_of::<u64>())]
}
