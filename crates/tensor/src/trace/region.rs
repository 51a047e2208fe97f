//! A graph inside the one being traced: a branch, or a part of a loop.

use std::collections::HashMap;
use std::sync::Arc;

use pelton_ir::{Graph, GraphBuilder, Result, ValueId, ensure};

use super::copy::{Renaming, copy_without_effects, finish_with};
use super::recorder::{Recorder, value_of};
use super::with_session;
use crate::autograd::TapePart;
use crate::tensor::Data;
use crate::{Handle, Tensor};

/// It keeps its nodes and its part of the tape, so that a gradient needs no second run of the user's function.
pub(crate) struct Region {
    recorder: Recorder,
    arguments: Vec<ValueId>,
}

impl Region {
    pub fn new() -> Self {
        Self { recorder: Recorder::new(), arguments: Vec::new() }
    }

    pub fn argument(&mut self, like: &Tensor) -> Tensor {
        let ty = match &like.data {
            Data::Traced(traced) => traced.graph_type(),
            Data::Array(array) => array.ty().clone().into(),
        };
        let value = self.recorder.builder.input(ty);
        self.arguments.push(value);
        self.recorder.tensor(value, like.device())
    }

    pub fn tape(&self) -> &TapePart {
        &self.recorder.tape
    }

    /// Adds the operations of `work` to the region.
    pub fn enter<R>(&mut self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let recorder = std::mem::replace(&mut self.recorder, Recorder::new());
        with_session(|session| session.recorders.push(recorder));
        let (result, tape) = TapePart::of(work);
        self.recorder = with_session(|session| session.recorders.pop()).expect("it was pushed above");
        self.recorder.tape.include(&tape);
        // They hold parts of the tape, which may come to hold this region.
        self.recorder.origins = Default::default();
        let (result, id) = (result?, |grad: &Option<Handle>| grad.as_ref().map(Handle::id));
        ensure!(
            self.recorder.grads.drain(..).all(|(slot, before)| id(&slot.contents().grad) == id(&before)),
            Runtime,
            "a branch or a loop's body can add to the .grad of an outside tensor, but cannot leave one set or cleared \
             that was not so before; call zero_grad() on both sides of the step, or call backward() outside"
        );
        Ok(result)
    }

    /// Computes the region's values again in the open graph, where its tensors can then be used.
    pub fn repeat(&self, arguments: &[Tensor]) -> Result<()> {
        let Recorder { id, builder, captures, repeated, tape, .. } = &self.recorder;
        let given = self.arguments.iter().zip(arguments).map(|(&input, given)| Ok((input, value_of(given)?)));
        let mut renaming = given.collect::<Result<Renaming>>()?;
        with_session(|session| {
            // One that is lost is an error only where it is needed.
            renaming.extend(captures.iter().filter_map(|(outer, input)| Some((*input, session.capture(outer).ok()?))));
            let open = session.innermost();
            copy_without_effects(builder.nodes(), &mut open.builder, &mut renaming)?;
            for (&earlier, values) in repeated {
                let values = values.iter().filter_map(|(&old, value)| Some((old, *renaming.get(value)?)));
                open.repeated.insert(earlier, values.collect());
            }
            open.repeated.insert(*id, renaming);
            open.tape.include(tape);
            Ok(())
        })
    }

    /// Two regions with their results as the graphs of one node, and the outer values that follow their arguments.
    pub fn join(mut pair: [(&mut Self, &[Tensor]); 2]) -> Result<([Arc<Graph>; 2], Vec<Tensor>)> {
        let mut outputs = Vec::new();
        for (region, results) in &mut pair {
            outputs.push(region.enter(|| results.iter().map(value_of).collect::<Result<Vec<_>>>())?);
        }
        let (mut captures, mut places) = (Vec::new(), HashMap::new());
        for (outer, _) in pair.iter().flat_map(|(region, _)| &region.recorder.captures) {
            places.entry(outer.key()).or_insert_with(|| {
                captures.push(outer.clone());
                captures.len() - 1
            });
        }
        let graph = |at: usize| {
            let (Self { recorder, arguments }, mut builder) = (&*pair[at].0, GraphBuilder::default());
            let mut renaming: Renaming = arguments
                .iter()
                .map(|&input| (input, builder.input(recorder.builder.type_of(input).clone())))
                .collect();
            let inputs: Vec<_> = captures.iter().map(|outer| builder.input(outer.graph_type())).collect();
            renaming.extend(recorder.captures.iter().map(|(outer, input)| (*input, inputs[places[&outer.key()]])));
            finish_with(builder, renaming, recorder.builder.nodes(), &outputs[at]).map(Arc::new)
        };
        let graphs = [graph(0)?, graph(1)?];
        Ok((graphs, captures.into_iter().map(|outer| Data::Traced(outer).into()).collect()))
    }
}
