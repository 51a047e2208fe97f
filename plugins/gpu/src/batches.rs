//! Commands from all runs and threads, in one order, submitted many at a time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pelton_ir::{Result, error};
use pelton_printer::wgsl::MOST_WORK;
use pelton_provider::{Ticket, lock};
use wgpu::{CommandEncoder, PollError, PollType, SubmissionIndex};

use crate::gpu::Gpu;
use crate::pipelines::Pipeline;

/// A batch is submitted once it reaches one of these, or `MOST_WORK`.
const MOST_COMMANDS: usize = 256;
const MOST_COPIED_BYTES: u64 = 32 << 20;
/// Further submissions wait, which bounds the memory that unfinished ones hold.
const MOST_UNFINISHED: usize = 8;

pub enum Command {
    Dispatch {
        pipeline: Arc<Pipeline>,
        bindings: wgpu::BindGroup,
        workgroups: u32,
        work: u64,
    },
    /// Each buffer comes with the offset of the first byte.
    Copy {
        from: (wgpu::Buffer, u64),
        to: (wgpu::Buffer, u64),
        bytes: u64,
    },
}

/// A ticket is the number of a batch, from 1.
pub struct Batches {
    gpu: Gpu,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: Batch,
    submitted: Ticket,
    /// The last that is known to have finished.
    reached: Ticket,
    /// The latest submissions. All earlier ones have finished.
    recent: VecDeque<(Ticket, SubmissionIndex)>,
}

#[derive(Default)]
struct Batch {
    commands: Vec<Command>,
    work: u64,
    copied_bytes: u64,
}

impl Batches {
    pub fn new(gpu: &Gpu) -> Self {
        Self { gpu: gpu.clone(), state: Mutex::default() }
    }

    pub fn record(&self, command: Command) -> Result<()> {
        let mut state = lock(&self.state);
        let open = &mut state.open;
        match command {
            Command::Dispatch { work, .. } => {
                open.work += work;
                self.gpu.counters.dispatches.add(1);
            }
            Command::Copy { bytes, .. } => open.copied_bytes += bytes,
        }
        open.commands.push(command);
        if open.commands.len() >= MOST_COMMANDS || open.work >= MOST_WORK || open.copied_bytes >= MOST_COPIED_BYTES {
            self.submit(&mut state)?;
        }
        Ok(())
    }

    /// That of the last command so far, or 0 if there has been none.
    pub fn ticket(&self) -> Ticket {
        let state = lock(&self.state);
        state.submitted + Ticket::from(!state.open.commands.is_empty())
    }

    /// Whether the batch has finished within the time, if one is given.
    pub fn wait(&self, ticket: Ticket, timeout: Option<Duration>) -> Result<bool> {
        let mut state = lock(&self.state);
        if ticket > state.submitted {
            self.submit(&mut state)?;
        }
        let submission = state.recent.iter().find(|&&(recent, _)| recent == ticket).map(|(_, index)| index.clone());
        let is_new = ticket > state.reached;
        drop(state);
        let is_done = self.poll(
            submission.map_or(PollType::Poll, |index| PollType::Wait { submission_index: Some(index), timeout }),
        )?;
        if is_done {
            self.gpu.counters.waits.add(usize::from(is_new && timeout != Some(Duration::ZERO)));
            let reached = &mut lock(&self.state).reached;
            *reached = ticket.max(*reached);
        }
        Ok(is_done)
    }

    pub fn finish(&self) -> Result<()> {
        self.wait(self.ticket(), None).map(drop)
    }

    fn poll(&self, kind: PollType) -> Result<bool> {
        match self.gpu.attempt(|device| device.poll(kind))? {
            Ok(_) => Ok(true),
            Err(PollError::Timeout) => Ok(false),
            Err(cause) => Err(self.gpu.give_up(error!(Runtime, "cannot wait for the GPU: {cause}"))),
        }
    }

    fn submit(&self, state: &mut State) -> Result<()> {
        if state.recent.len() == MOST_UNFINISHED {
            self.poll(PollType::Wait { submission_index: Some(state.recent[0].1.clone()), timeout: None })?;
            state.recent.pop_front();
        }
        let commands = std::mem::take(&mut state.open).commands;
        let submission = self.gpu.attempt(|device| {
            let mut encoder = device.create_command_encoder(&Default::default());
            encode(&mut encoder, &commands);
            self.gpu.queue.submit([encoder.finish()])
        });
        let submission = submission.and_then(|index| index.ok_or_else(|| error!(Runtime, "the GPU refused a batch")));
        // The batch's results have been handed out already.
        let index = submission.map_err(|cause| self.gpu.give_up(cause))?;
        state.submitted += 1;
        state.recent.push_back((state.submitted, index));
        self.gpu.counters.submissions.add(1);
        Ok(())
    }
}

/// Consecutive dispatches share a pass. wgpu puts barriers between those that touch the same buffer.
fn encode(encoder: &mut CommandEncoder, commands: &[Command]) {
    let mut pass = None;
    for command in commands {
        match command {
            Command::Dispatch { pipeline, bindings, workgroups, .. } => {
                let pass =
                    pass.get_or_insert_with(|| encoder.begin_compute_pass(&Default::default()).forget_lifetime());
                pass.set_pipeline(&pipeline.handle);
                pass.set_bind_group(0, bindings, &[]);
                pass.dispatch_workgroups(*workgroups, 1, 1);
            }
            Command::Copy { from, to, bytes } => {
                pass = None;
                encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *bytes);
            }
        }
    }
}
