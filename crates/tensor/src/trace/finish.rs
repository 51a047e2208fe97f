//! From the end of a trace to its recording: what changed, and the backward pass if the tape will want one.

use pelton_device::DeviceHandle;
use pelton_ir::{Graph, NodeKind, Result, Symbol, ValueId, bail, ensure};

use super::aliases::output_views;
use super::copy::extract;
use super::recorder::value_of;
use super::stand_in::{GradUse, StandIn};
use super::{Output, Recording, Session, TracedBackward, TracedGraph, with_session};
use crate::autograd::{self, Edge, Hook, Options};
use crate::boundary::{Aliases, Boundary, GradChange, Homes, Interface, Port, Source, Tracking};
use crate::{Handle, Tensor, host, mode};

pub(super) fn finish(results: Vec<Output>) -> Result<(Recording, Vec<Handle>)> {
    let fallbacks = results.iter().map(|result| result.fallback).collect();
    let held = |result: &Output| result.handle.as_ref().map(|handle| Handle::from(handle.slot().into_owned()));
    let handles: Vec<_> = results.iter().map(held).collect();
    let visible = with_session(|session| session.visible_slots(&handles));
    // A view among them may be outdated.
    visible.iter().filter(|(.., is_new)| *is_new).for_each(|(_, slot, _)| drop(slot.read(u64::MAX)));
    let views = output_views(&visible);
    let mut outputs: Vec<_> = results.into_iter().map(|result| result.value).collect();
    let result_count = outputs.len();
    let mut ports = ports(&mut outputs)?;
    let mut output_values = outputs.iter().map(value_of).collect::<Result<Vec<_>>>()?;
    let forward_nodes = with_session(|session| session.innermost().builder.nodes().len());

    let is_live = |output: &Tensor| output.requires_grad() && !autograd::is_spent(output);
    let differentiable: Vec<_> = (0..outputs.len()).filter(|&at| is_live(&outputs[at])).collect();
    let is_wanted = mode::is_grad_enabled() && !differentiable.is_empty();
    let interior = autograd::lead_to_others(&differentiable.iter().map(|&at| &outputs[at]).collect::<Vec<_>>());
    let pullback = is_wanted.then(|| trace_backward(&outputs, &differentiable));

    let (builder, sources, guards, stand_ins) = with_session(|session| {
        let builder = std::mem::take(&mut session.innermost().builder);
        (builder, session.sources.clone(), session.guards.clone(), std::mem::take(&mut session.stand_ins))
    });
    ports.extend(stand_ins[ports.len()..].iter().map(unchanged_port));
    let joint = builder.finish(&[]);
    let (main, mut node_devices) = node_devices(&joint)?;
    let backward = pullback.map(|pullback| {
        let devices = node_devices.split_off(forward_nodes);
        pullback.and_then(|pullback| split_backward(&joint, (&main, devices), pullback, &mut output_values))
    });
    let inputs = joint.inputs().iter().zip(sources).filter_map(|(&input, source)| Some((input, source?)));
    let (inputs, sources): (Vec<_>, _) = inputs.unzip();
    let graph = extract(&joint, &inputs, &joint.nodes()[..forward_nodes], &output_values)?;
    let mut marks = with_session(|session| std::mem::take(&mut session.innermost().marks));
    marks.resize(forward_nodes, None);
    let homes = Homes {
        ports: stand_ins.iter().map(|stand_in| stand_in.input.device().clone()).collect(),
        results: outputs[..result_count].iter().map(|output| output.device().clone()).collect(),
    };
    let forward = TracedGraph { graph, main, node_devices };
    let (handles, hooks): (Vec<_>, Vec<Vec<Hook>>) = stand_ins.into_iter().map(|one| (one.outer, one.hooks)).unzip();
    let interface = Interface { ports, sources, fallbacks, guards };
    let aliases = Aliases { outputs: views, ..with_session(|session| std::mem::take(&mut session.aliases)) };
    let differentiable = if is_wanted { differentiable.into() } else { Default::default() };
    let captured = (0..handles.len()).filter(|&at| super::position(&handles[at]) == Some(at)).collect();
    let boundary = Boundary { differentiable, captured, interior, aliases, hooks, ..Boundary::new(interface, homes) };
    Ok((Recording { boundary, forward, backward, stages: marks }, handles))
}

/// The main device, which runs the control flow, and each node's.
fn node_devices(graph: &Graph) -> Result<(DeviceHandle, Vec<DeviceHandle>)> {
    let (main, mut devices) =
        with_session(|session| (session.main.take(), std::mem::take(&mut session.innermost().devices)));
    let (host, mut varies) = (host()?, vec![true; graph.value_count()]);
    let main = main.filter(|main| !main.is_anywhere()).unwrap_or_else(|| host.clone());
    devices.resize(graph.nodes().len(), host.clone());
    for (node, device) in graph.nodes().iter().zip(&mut devices) {
        // Only what is the same at each run is free to follow its readers.
        let is_fixed = matches!(node.kind, NodeKind::Op(_)) && !node.inputs.iter().any(|input| varies[input.index()]);
        node.outputs.iter().for_each(|output| varies[output.index()] = !is_fixed);
        match node.kind {
            NodeKind::Cond { .. } | NodeKind::Loop { .. } | NodeKind::List(_) => *device = main.clone(),
            _ if device.is_anywhere() && !is_fixed => *device = host.clone(),
            _ => {}
        }
    }
    Ok((main, devices))
}

fn unchanged_port(stand_in: &StandIn) -> Port {
    Port {
        ty: stand_in.input.ty().clone(),
        tracking: stand_in.tracking,
        has_grad: if let GradUse::Read(first) = &stand_in.grad { Some(first.is_some()) } else { None },
        is_written: false,
        grad_change: GradChange::None,
    }
}

/// Describes each stand-in, and adds what it has gained to `outputs`.
fn ports(outputs: &mut Vec<Tensor>) -> Result<Vec<Port>> {
    with_session(|session| (0..session.stand_ins.len()).map(|at| port(session, at, outputs)).collect())
}

fn port(session: &Session, at: usize, outputs: &mut Vec<Tensor>) -> Result<Port> {
    let stand_in = &session.stand_ins[at];
    let (mut port, StandIn { input, slot, .. }) = (unchanged_port(stand_in), stand_in);
    let (value, grad) = {
        let contents = slot.contents();
        (contents.value.clone(), contents.grad.clone())
    };
    ensure!(
        (Tracking::of(&value) == Tracking::Leaf) == (stand_in.tracking == Tracking::Leaf),
        Runtime,
        "a compiled function changed requires_grad of an outside {} and left it so; do that outside the function",
        input.ty()
    );
    ensure!(
        value.ty() == input.ty(),
        Runtime,
        "a compiled function cannot turn an outside {} into {}; bind a Module's attribute to the new tensor instead",
        input.ty(),
        value.ty()
    );
    ensure!(
        value.device() == input.device(),
        Runtime,
        "a compiled function cannot move an outside {} from {} to {}; do that outside the function",
        input.ty(),
        input.device(),
        value.device()
    );
    let keeps_edge = value.edge.as_ref().map(Edge::order) == input.edge.as_ref().map(Edge::order);
    if session.is_view_of_input(Source::Value(at)) {
        ensure!(
            keeps_edge,
            Unsupported,
            "a compiled function cannot record a change of an outside {} whose elements it also reaches through \
             another tensor; pass one of the two, and take the view inside",
            input.ty()
        );
    } else if !value.data.is(&input.data) {
        port.is_written = true;
        outputs.push(if keeps_edge { value.detach() } else { value });
    }
    let is_view =
        grad.as_ref().is_some_and(|grad| stand_in.grad.is_first(grad)) && session.is_view_of_input(Source::Grad(at));
    let new_grad = grad.as_ref().map(|grad| grad.target().contents().value.clone());
    port.grad_change = match (&stand_in.grad, grad.as_ref().zip(new_grad.as_ref())) {
        _ if is_view => GradChange::None,
        (GradUse::Untouched, _) | (GradUse::Read(None), None) => GradChange::None,
        (_, None) => GradChange::Cleared,
        (GradUse::Read(Some((_, first))), Some((_, last))) if first.data.is(&last.data) => GradChange::None,
        (GradUse::Read(Some((first, _))), Some((last, _))) if first.id() == last.id() => GradChange::Updated,
        (_, Some(_)) => GradChange::Replaced,
    };
    outputs.extend(new_grad.filter(|_| port.grad_change.has_output()).map(|grad| grad.detach()));
    Ok(port)
}

struct Pullback {
    seeds: Vec<ValueId>,
    /// For each position that requires a gradient, where it has one.
    grads: Vec<Option<ValueId>>,
}

/// Goes on tracing, from a gradient for each differentiable output to those of the inputs.
fn trace_backward(outputs: &[Tensor], differentiable: &[usize]) -> Result<Pullback> {
    let state = || {
        let mut written = Vec::new();
        ports(&mut written).map(|_| written)
    };
    let before = state()?;
    let (roots, inputs) = with_session(|session| {
        let seeded = |&at: &usize| {
            session.sources.push(None);
            (outputs[at].clone(), Some(session.recorders[0].input(outputs[at].ty().clone(), outputs[at].device())))
        };
        let roots: Vec<_> = differentiable.iter().map(seeded).collect();
        // The outer tape will run these hooks itself.
        session.stand_ins.iter().flat_map(|stand_in| &stand_in.hooks).for_each(Hook::remove);
        let inputs = session.stand_ins.iter().map(|stand_in| stand_in.input.clone());
        (roots, inputs.filter(Tensor::requires_grad).collect::<Vec<_>>())
    });
    let grads = autograd::gradients(&roots, &inputs, Options::default())?;
    let after = state()?;
    if before.len() != after.len() || !before.iter().zip(&after).all(|(a, b)| a.data.is(&b.data)) {
        bail!(
            Unsupported,
            "a hook or custom backward changes a tensor, which needs backward() inside the compiled function"
        );
    }
    Ok(Pullback {
        seeds: roots.iter().flat_map(|(_, seed)| seed).map(value_of).collect::<Result<_>>()?,
        grads: grads.iter().map(|grad| grad.as_ref().map(value_of).transpose()).collect::<Result<_>>()?,
    })
}

/// The nodes after the forward ones as a graph. What it needs of the forward graph is added to that one's outputs.
fn split_backward(
    joint: &Graph,
    (main, devices): (&DeviceHandle, Vec<DeviceHandle>),
    Pullback { seeds, grads }: Pullback,
    forward_outputs: &mut Vec<ValueId>,
) -> Result<TracedBackward> {
    let (forward, backward) = joint.nodes().split_at(joint.nodes().len() - devices.len());
    let outputs: Vec<_> = grads.iter().flatten().copied().collect();
    let mut is_available = vec![false; joint.value_count()];
    seeds
        .iter()
        .chain(backward.iter().flat_map(|node| &node.outputs))
        .for_each(|value| is_available[value.index()] = true);
    let measures = forward.iter().filter_map(|node| match &node.kind {
        NodeKind::Measure(symbol) => Some((symbol.clone(), node.inputs[0])),
        _ => None,
    });
    // The counts come first, and tell the backward pass the sizes that the forward pass measured.
    let (measured, mut residuals): (Vec<Symbol>, Vec<_>) = measures.unzip();
    for value in backward.iter().flat_map(|node| &node.inputs).chain(&outputs) {
        if !std::mem::replace(&mut is_available[value.index()], true) {
            joint.type_of(*value).tensor()?;
            residuals.push(*value);
        }
    }
    let graph = extract(joint, &[residuals.as_slice(), &seeds].concat(), backward, &outputs)?;
    forward_outputs.extend(&residuals);
    let graph = TracedGraph { graph, main: main.clone(), node_devices: devices };
    Ok(TracedBackward { graph, measured, gives: grads.iter().map(Option::is_some).collect() })
}
