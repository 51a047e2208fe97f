//! Divides a graph into stages that run one after the other.

use pelton_ir::{Graph, NodeKind, Result, Type, ValueId, ensure};

use crate::Uses;
use crate::dead_code::live_nodes;

/// A stage for each live node, such that none needs a later one.
pub struct Staging<'a> {
    graph: &'a Graph,
    uses: Uses,
    live: Vec<usize>,
    /// For each node, those that must not come in a later stage.
    needs: Vec<Vec<usize>>,
    stages: Vec<usize>,
}

impl<'a> Staging<'a> {
    fn new(graph: &'a Graph) -> Self {
        let (uses, live, count) = (Uses::of(graph), live_nodes(graph), graph.nodes().len());
        let (mut needs, mut last_effect, mut last_measure) = (vec![Vec::new(); count], None, None);
        for &position in &live {
            let node = &graph.nodes()[position];
            needs[position].extend(node.inputs.iter().filter_map(|&input| graph.producer(input)).chain(last_measure));
            if node.kind.has_effects() {
                needs[position].extend(last_effect.replace(position));
            }
            if matches!(node.kind, NodeKind::Measure(_)) {
                last_measure = Some(position);
            }
        }
        Self { graph, uses, live, needs, stages: vec![0; count] }
    }

    /// A mark spreads to its unmarked producers. What no marked node needs goes last.
    pub fn by_marks(graph: &'a Graph, marks: &[Option<usize>], count: usize) -> Result<Self> {
        let mut staging = Self::new(graph);
        staging.stages = marks.iter().map(|mark| mark.unwrap_or(count - 1)).collect();
        staging.pull_needs();
        for &position in &staging.live {
            let (mark, stage) = (marks[position].unwrap_or(0), staging.stages[position]);
            ensure!(mark < count, Value, "there is a mark for stage {mark}, but the pipeline has {count} stages");
            // A value without operands, such as a number, belongs wherever it is first needed.
            let node = &graph.nodes()[position];
            ensure!(
                mark <= stage || node.inputs.is_empty(),
                Value,
                "stage {stage} needs the result of {} in stage {mark}; values can only go on to later stages",
                node.kind.name()
            );
        }
        Ok(staging)
    }

    /// Cuts the nodes' order into stages of about equal duration, where little has to be passed on. Both functions give
    /// a time: that of running a node, and that of passing on a value.
    pub fn by_cost(
        graph: &'a Graph,
        count: usize,
        running: &dyn Fn(usize) -> f64,
        passing: &dyn Fn(ValueId) -> f64,
    ) -> Self {
        let mut staging = Self::new(graph);
        let (mut changes, last_uses) = (vec![0.0; graph.nodes().len() + 1], graph.last_uses());
        // The position after each cut, the time before it, and the time of passing it.
        let (mut cuts, mut elapsed, mut passed) = (Vec::new(), 0.0, 0.0);
        for (position, node) in graph.nodes().iter().enumerate() {
            cuts.push((position, elapsed, passed));
            if staging.live.binary_search(&position).is_ok() {
                elapsed += running(position);
                for (&output, last) in node.outputs.iter().filter_map(|it| Some((it, last_uses[it.index()]?))) {
                    passed += passing(output);
                    changes[last] -= passing(output);
                }
            }
            passed += changes[position];
        }
        for stage in 1..count {
            let ideal = elapsed * stage as f64 / count as f64;
            let badness = |&&(_, before, passed): &&(usize, f64, f64)| (before - ideal).abs() + passed;
            let best = cuts.iter().min_by(|a, b| badness(a).total_cmp(&badness(b)));
            staging.stages[best.map_or(0, |cut| cut.0)..].iter_mut().for_each(|own| *own += 1);
        }
        staging
    }

    /// Each node comes as early as its needs allow, and no earlier than `floor` says for the inputs that it reads.
    pub fn by_inputs(graph: &'a Graph, floor: &[usize]) -> Self {
        let mut staging = Self::new(graph);
        for (&input, &floor) in graph.inputs().iter().zip(floor) {
            staging.uses.readers(input).iter().for_each(|&at| staging.stages[at] = staging.stages[at].max(floor));
        }
        for &position in &staging.live {
            let needed = staging.needs[position].iter().map(|&need| staging.stages[need]);
            staging.stages[position] = needed.fold(staging.stages[position], usize::max);
        }
        staging
    }

    /// Moves work forward until no list leaves its stage, and each input of `updates` gets its new value no later than
    /// in the first stage that reads it. Otherwise the next item would read it too early.
    pub fn settle(&mut self, updates: &[(ValueId, ValueId)]) {
        loop {
            let mut limits = Vec::new();
            for &(old, new) in updates {
                limits.extend(self.graph.producer(new).zip(self.readers(old).min()));
            }
            for &position in &self.live {
                let is_list = |value: &&ValueId| matches!(self.graph.type_of(**value), Type::List(_));
                let lists = self.graph.nodes()[position].inputs.iter().filter(is_list);
                limits.extend(lists.map(|&list| (position, self.stage_of(list))));
            }
            limits.retain(|&(position, limit)| self.stages[position] > limit);
            if limits.is_empty() {
                return;
            }
            limits.into_iter().for_each(|(position, limit)| self.stages[position] = self.stages[position].min(limit));
            self.pull_needs();
        }
    }

    fn pull_needs(&mut self) {
        for &position in self.live.iter().rev() {
            for &need in &self.needs[position] {
                self.stages[need] = self.stages[need].min(self.stages[position]);
            }
        }
    }

    /// The stage that makes a value. An input is there from the first.
    pub fn stage_of(&self, value: ValueId) -> usize {
        self.graph.producer(value).map_or(0, |position| self.stages[position])
    }

    /// The stages that read a value.
    pub fn readers(&self, value: ValueId) -> impl Iterator<Item = usize> {
        let live = self.uses.readers(value).iter().filter(|position| self.live.binary_search(position).is_ok());
        live.map(|&position| self.stages[position])
    }

    /// The positions of a stage's nodes, in order.
    pub fn nodes(&self, stage: usize) -> Vec<usize> {
        self.live.iter().copied().filter(|&position| self.stages[position] == stage).collect()
    }

    pub fn uses(&self) -> &Uses {
        &self.uses
    }
}
