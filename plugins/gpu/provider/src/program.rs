//! A graph, ready to run on inputs of any layout.

use std::sync::Arc;

use pelton_gpu_generator::wgsl::Limits;
use pelton_gpu_generator::{KernelPlan, Layout, optimize};
use pelton_ir::{Graph, GraphBuilder, NodeKind, Op, Result, Shape, TensorType};

use crate::cache::Cache;
use crate::context::{Context, Tensor};
use crate::routine::{Host, Routine};

/// Enough for a loop over the slices of a short sequence.
const MOST_LAYOUTS: usize = 64;

pub struct Program {
    pub context: Arc<Context>,
    graph: Graph,
    limits: Limits,
    /// By the layouts of the inputs.
    routines: Cache<Vec<Layout>, Routine>,
}

impl Program {
    pub fn new(context: &Arc<Context>, graph: &Graph, limits: Limits) -> Result<Self> {
        let graph = optimize(graph, limits.bindings)?;
        Ok(Self { context: Arc::clone(context), graph, limits, routines: Cache::new(MOST_LAYOUTS) })
    }

    pub fn input_count(&self) -> usize {
        self.graph.inputs().len()
    }

    pub fn run(&self, inputs: &[&Tensor], host: Host<'_>) -> Result<Vec<Tensor>> {
        let layouts = inputs.iter().map(|input| input.layout.clone()).collect();
        let prepare =
            |layouts: &Vec<_>| Routine::new(&self.context, KernelPlan::new(&self.graph, layouts)?, &self.limits);
        self.routines.get_or_make(layouts, prepare)?.run(&self.context, inputs, host)
    }
}

/// The tensor, or a copy if its elements are not in row-major order.
pub fn row_major(context: &Arc<Context>, tensor: &Tensor) -> Result<Tensor> {
    if tensor.layout.is_row_major() {
        return Ok(tensor.clone());
    }
    let mut builder = GraphBuilder::default();
    let input = builder.input(TensorType::new(tensor.dtype, tensor.layout.dims.iter().copied().collect::<Shape>()));
    let outputs = builder.push(NodeKind::Op(Op::Copy), &[input])?;
    let copy = Program::new(context, &builder.finish(&outputs), context.limits)?;
    Ok(copy.run(&[tensor], &|_, _, _| unreachable!("a copy has no callback"))?.remove(0))
}
