//! Launches with their pipelines compiled and their parameters on the device: all that is left for a run is to bind buffers.

use std::sync::Arc;

use pelton_ir::Result;
use pelton_planner::Work;
use pelton_printer::wgsl::{Binding, Dispatch, Limits, PARAMETER_BYTES, Shader};
use pelton_provider::Place;
use wgpu::{BindGroupDescriptor, BindGroupEntry, BindingResource, BufferBinding, BufferSize, BufferUsages};

use crate::adapters::ALIGNMENT;
use crate::backend::Wgpu;
use crate::batches::Command;
use crate::pipelines::Pipeline;

pub struct Sequence {
    launches: Vec<Launch>,
    /// The blocks of all dispatches. Each is bound together with the start of those that follow.
    parameters: wgpu::Buffer,
}

struct Launch {
    pipeline: Arc<Pipeline>,
    /// Each with the number of its place.
    bindings: Vec<(usize, Binding)>,
    /// Each with the offset of its parameters.
    dispatches: Vec<(Dispatch, usize)>,
}

impl Sequence {
    pub fn new(device: &Wgpu, works: &[Work], slots: &[usize], limits: &Limits) -> Result<Self> {
        let mut parameters = Vec::<u8>::new();
        let compile = |work: &Work| {
            let Shader { source, bindings, dispatches } = Shader::new(work, limits)?;
            let pipeline =
                device.pipelines.get_or_make(source, |source| Pipeline::compile(&device.gpu, source, &bindings))?;
            let place = |mut dispatch: Dispatch| {
                let offset = parameters.len().next_multiple_of(ALIGNMENT);
                parameters.resize(offset, 0);
                parameters.extend(bytemuck::cast_slice(&std::mem::take(&mut dispatch.parameters)));
                (dispatch, offset)
            };
            let bindings = bindings.into_iter().map(|binding| (slots[binding.storage], binding));
            Ok(Launch {
                pipeline,
                bindings: bindings.collect(),
                dispatches: dispatches.into_iter().map(place).collect(),
            })
        };
        let launches = works.iter().map(compile).collect::<Result<_>>()?;
        parameters.resize(parameters.len() + PARAMETER_BYTES, 0);
        Ok(Self { launches, parameters: device.gpu.buffer_of(&parameters, BufferUsages::UNIFORM)? })
    }

    /// It only records commands.
    pub fn run(&self, device: &Wgpu, places: &[Place<'_, Wgpu>]) -> Result<()> {
        for Launch { pipeline, bindings, dispatches } in &self.launches {
            for &(Dispatch { workgroups, work, .. }, offset) in dispatches {
                let window = |(slot, binding): &(usize, Binding)| {
                    (places[*slot].buffer, places[*slot].offset + binding.bytes.start, binding.bytes.len())
                };
                let ranges =
                    [(&self.parameters, offset, PARAMETER_BYTES)].into_iter().chain(bindings.iter().map(window));
                let entries = ranges.zip(0..).map(|((buffer, start, len), binding)| {
                    let (offset, size) = (start as u64, BufferSize::new(len as u64));
                    BindGroupEntry {
                        binding,
                        resource: BindingResource::Buffer(BufferBinding { buffer, offset, size }),
                    }
                });
                let group = BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.layout,
                    entries: &entries.collect::<Vec<_>>(),
                };
                let bindings = device.gpu.attempt(|device| device.create_bind_group(&group))?;
                device.batches.record(Command::Dispatch {
                    pipeline: Arc::clone(pipeline),
                    bindings,
                    workgroups,
                    work,
                })?;
            }
        }
        Ok(())
    }
}
