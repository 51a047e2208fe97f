//! The passes that a graph goes through before it runs on the CPU.

use pelton_compiler::{
    choose_layouts, chunk_losses, concatenate_updates, everywhere, fold_constants, form_byte_tables,
    form_linear_layers, form_quantizers, fuse_epilogues, fuse_loops, merge_accumulations, merge_common_nodes,
    merge_projections, pass_half_weights, remove_dead_code, round_early, simplify, streamline_decoders,
};
use pelton_device::{Device, Input, Value, transfer};
use pelton_ir::{Graph, Literal, Op, Outputs, Result, TensorType};
use pelton_runtime::sync::poll;

use crate::device::Cpu;
use crate::ops::fused::LOOP_RULES;

const PASSES: &[fn(&Graph) -> Result<Graph>] = &[
    remove_dead_code,
    concatenate_updates,
    |graph| fold_constants(graph, &evaluate),
    simplify,
    merge_common_nodes,
    remove_dead_code,
    form_linear_layers,
    streamline_decoders,
    form_quantizers,
    form_byte_tables,
    merge_projections,
    merge_accumulations,
    chunk_losses,
    pass_half_weights,
    round_early,
    merge_common_nodes,
    remove_dead_code,
    choose_layouts,
    |graph| fuse_loops(graph, LOOP_RULES),
    remove_dead_code,
    fuse_epilogues,
];

pub(crate) fn optimize(graph: &Graph) -> Result<Graph> {
    let next = |graph: Graph, pass: &fn(&Graph) -> Result<Graph>| {
        poll()?;
        pass(&graph)
    };
    everywhere(graph, &|graph| PASSES[1..].iter().try_fold(PASSES[0](graph)?, next))
}

fn evaluate(op: &Op, operands: &[&Literal], types: &[&TensorType]) -> Result<Outputs<Literal>> {
    let operands = operands.iter().map(|operand| Cpu.upload(operand.ty(), operand.bytes()));
    let results = Cpu.execute(op, &Input::offered(&mut operands.collect::<Result<Vec<_>>>()?), types)?;
    let download = |(buffer, &ty): (_, &&TensorType)| {
        Literal::new(ty.clone(), transfer::read(&Value { ty: ty.clone(), buffer }, &Cpu)?)
    };
    results.into_iter().zip(types).map(download).collect()
}
