//! Where the graph's values lie, and which memory a node may write over.

use pelton_ir::{Graph, Result, ValueId};

use super::Planner;
use crate::expr::{Expr, Term};
use crate::kernel::{Kernel, Map};
use crate::{Access, Command, Input, StorageId, View, Work};

pub(super) struct Lives<'a> {
    inputs: &'a [Input],
    views: Vec<Option<View>>,
    /// For each value, the last node that reads it. For an output that is `end`, the number of nodes.
    last_uses: Vec<Option<usize>>,
    end: usize,
    /// For each storage, the last node that reads one of the values in it so far.
    storages: Vec<Option<usize>>,
}

impl<'a> Lives<'a> {
    pub fn new(graph: &Graph, inputs: &'a [Input]) -> Result<Self> {
        let (views, end) = (vec![None; graph.value_count()], graph.nodes().len());
        let mut lives = Self { inputs, views, last_uses: graph.last_uses(), end, storages: Vec::new() };
        for (storage, (&value, input)) in graph.inputs().iter().zip(inputs).enumerate() {
            let dtype = graph.type_of(value).tensor()?.dtype;
            lives.define(value, &View { storage, dtype, layout: input.layout.clone() });
        }
        Ok(lives)
    }

    pub fn define(&mut self, value: ValueId, view: &View) {
        self.storages.resize(self.storages.len().max(view.storage + 1), None);
        self.storages[view.storage] = self.storages[view.storage].max(self.last_uses[value.index()]);
        self.views[value.index()] = Some(view.clone());
    }

    pub fn views(&self, values: &[ValueId]) -> Vec<View> {
        values.iter().map(|value| self.views[value.index()].clone().expect("values precede their uses")).collect()
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.last_uses[value.index()] == Some(self.end)
    }

    /// Whether the view is dense, and nothing will look at its storage after this node.
    fn is_spent(&self, view: &View, time: usize) -> bool {
        view.layout.is_row_major()
            && self.inputs.get(view.storage).is_none_or(|input| input.access == Access::Donated)
            && self.storages.get(view.storage).is_some_and(|&last| last <= Some(time))
    }
}

impl Planner<'_> {
    /// The first operand if the node can write over it, and otherwise a copy.
    pub(super) fn writable(&mut self, operands: &[View], lives: &Lives<'_>, time: usize) -> Result<View> {
        let x = &operands[0];
        if !lives.is_spent(x, time) || operands[1..].iter().any(|other| other.storage == x.storage) {
            return self.copy(x);
        }
        self.forget(x.storage);
        Ok(x.clone())
    }

    /// Moves a result of the steps from `first_step` on into a donated input that it is computed from, element by
    /// element. A training step then needs no second copy of its state, and finds that at the same address each time.
    pub(super) fn move_into_input(&mut self, result: &mut View, first_step: usize, lives: &Lives<'_>, time: usize) {
        let steps = &mut self.plan.steps[first_step..];
        let uses = |step: &Command, storage| step.reads().iter().chain(&step.writes()).any(|it| it.storage == storage);
        let [at] = (0..steps.len()).filter(|&at| uses(&steps[at], result.storage)).collect::<Vec<_>>()[..] else {
            return;
        };
        let (step, later) = steps[at..].split_first_mut().expect("it has been found there");
        let Command::Launch(Work::Kernel { kernel: Kernel::Map(map), .. }) = step else { return };
        let [store] =
            (0..map.stores.len()).filter(|&at| map.stores[at].target.storage == result.storage).collect::<Vec<_>>()[..]
        else {
            return;
        };
        let is_dense = |expr: &Expr| matches!(&expr.term, Term::Position(layout) if layout.dims == map.dims && layout.offset == 0 && layout.is_row_major());
        if result.storage < lives.inputs.len()
            || map.stores[store].target != *result
            || !is_dense(&map.stores[store].position)
        {
            return;
        }
        let suits = |input: &&View| {
            input.storage < lives.inputs.len()
                && input.dtype == result.dtype
                && lives.is_spent(input, time)
                && !later.iter().any(|step| uses(step, input.storage))
                && !map.stores.iter().any(|store| store.target.storage == input.storage)
                && positions_read(map, input.storage).all(|position| position.is_some_and(is_dense))
        };
        let Some(input) = crate::kernel::sources([&map.stores[store].value]).into_iter().find(suits) else { return };
        result.storage = input.storage;
        map.stores[store].target = result.clone();
        self.forget(result.storage);
    }

    /// Called for a storage whose elements are about to change.
    fn forget(&mut self, storage: StorageId) {
        self.numbers.remove(&storage);
        self.known.retain(|(view, _), made| made.iter().chain([view]).all(|view| view.storage != storage));
    }
}

/// Where a map reads a storage. A search has no one position.
fn positions_read(map: &Map, storage: StorageId) -> impl Iterator<Item = Option<&Expr>> {
    Expr::in_order(map.roots()).into_iter().filter_map(move |expr| match &expr.term {
        Term::Element(view) if view.storage == storage => Some(expr.operands.first()),
        Term::Place(view) if view.storage == storage => Some(None),
        _ => None,
    })
}
