//! A graph, ready to run on inputs of any sizes and layouts.

use std::sync::Arc;

use pelton_compiler::specialize;
use pelton_ir::{ErrorKind, Graph, Result, Symbol};
use pelton_planner::{Access, Input, Layout, Plan, Target, optimize};

use crate::context::{Context, Tensor};
use crate::routine::{Host, Outcome, Routine};
use crate::{Backend, Cache};

/// Enough for a loop over the slices of a short sequence.
const MOST_ROUTINES: usize = 64;

pub struct Program<B: Backend> {
    graph: Graph,
    options: Arc<B::Options>,
    target: Target,
    /// In the order in which a run gives their values.
    pub symbols: Vec<Symbol>,
    /// For each input, whether an output could take its place. Whether any other is donated needs no plan of its own.
    pub can_be_replaced: Vec<bool>,
    routines: Cache<Vec<i64>, Routine<B>>,
}

impl<B: Backend> Program<B> {
    pub fn new(context: &Context<B>, graph: &Graph, options: Arc<B::Options>) -> Result<Self> {
        let footprint = |&value| graph.type_of(value).tensor().map(|ty| (ty.dtype, ty.shape.element_count()));
        let outputs = graph.outputs().iter().map(footprint).collect::<Result<Vec<_>>>()?;
        let can_be_replaced =
            graph.inputs().iter().map(|input| Ok(outputs.contains(&footprint(input)?))).collect::<Result<_>>()?;
        let (target, symbols) = (context.backend().target(&options), graph.free_symbols().into_iter().collect());
        Ok(Self {
            graph: optimize(graph, &target)?,
            options,
            target,
            symbols,
            can_be_replaced,
            routines: Cache::new(MOST_ROUTINES),
        })
    }

    /// Takes the value of each symbol.
    pub fn run(
        &self,
        context: &Context<B>,
        inputs: &[(&Tensor<B>, Access)],
        symbols: &[i64],
        host: Host<'_>,
    ) -> Result<Outcome<B>> {
        // An input's storage begins at its aligned start, so that one plan serves the slices of a large tensor.
        let alignment = context.pool.memory.alignment;
        let start = |x: &Tensor<B>| x.layout.extent().start * x.dtype.bytes() / alignment * alignment;
        let placed: Vec<_> = inputs.iter().map(|&(input, _)| (input, start(input))).collect();
        let offset = |at: usize| placed[at].0.layout.offset - (placed[at].1 / placed[at].0.dtype.bytes()) as i64;
        let access = |at: usize| match inputs[at] {
            (x, Access::Donated) if !self.can_be_replaced[at] || Arc::strong_count(&x.block) > 1 => Access::Kept,
            (_, access) => access,
        };
        let mut key = symbols.to_vec();
        let accesses: Vec<_> = (0..inputs.len()).map(access).collect();
        for (at, (input, _)) in placed.iter().enumerate() {
            key.extend([accesses[at] as i64, offset(at)].iter().chain(&input.layout.strides));
        }
        let routine = self.routines.get_or_make(key, |_| {
            let input = |at: usize| Input {
                layout: Layout { offset: offset(at), ..inputs[at].0.layout.clone() },
                access: accesses[at],
            };
            let inputs: Vec<_> = (0..inputs.len()).map(input).collect();
            let bindings = self.symbols.iter().cloned().zip(symbols.iter().copied()).collect();
            let bound = (!symbols.is_empty()).then(|| specialize(&self.graph, &bindings)).transpose()?;
            let with = |target: &Target| {
                let plan = Plan::new(bound.as_ref().unwrap_or(&self.graph), &inputs, target)?;
                Routine::new(context, plan, inputs.len(), &self.options)
            };
            with(&self.target).or_else(|error| match error.kind() {
                // The driver needs memory of its own for kernels.
                ErrorKind::Memory => context.pool.empty().and_then(|()| with(&self.target)),
                // The library lacks some products, such as those of bfloat16 on older GPUs.
                ErrorKind::Unsupported if self.target.least_gemm.is_some() => {
                    with(&Target { least_gemm: None, ..self.target })
                }
                _ => Err(error),
            })
        })?;
        routine.run(context, &placed, host)
    }
}
