//! A stage of a schedule with values for its symbols, and the check that they suit it.

use std::sync::{Arc, Mutex, OnceLock};

use pelton_ir::{Bindings, Op, Result, Size, Symbol, TensorType, ensure};

use super::schedule::{Definition, Instruction, Schedule, Stage, Work};
use crate::view::Viewing;

/// So many stages at most remember the next, since dropping them recurses.
const MOST_LINKED_STAGES: usize = 128;

/// The tables are the stage's, bound.
pub(super) struct Binding {
    pub schedule: Arc<Schedule>,
    stage: usize,
    symbols: Bindings,
    pub types: Vec<TensorType>,
    pub symbolic_ops: Vec<Op>,
    /// Sizes that do not suit a region are an error only if it runs.
    pub regions: Vec<[Result<Binding>; 2]>,
    /// Layouts are known only once it runs. These are from the first time.
    pub viewings: Vec<OnceLock<Option<Viewing>>>,
    pub nanoseconds: usize,
    /// The last count that was measured, and the next stage for it.
    latest_next: Mutex<Option<(i64, Arc<Self>)>>,
}

impl Binding {
    /// Of the first stage.
    pub fn new(schedule: &Arc<Schedule>, symbols: &Bindings) -> Result<Self> {
        Self::of_stage(schedule, 0, symbols.clone())
    }

    /// Of the next stage, once this one has measured `symbol`.
    pub fn next(&self, symbol: &Symbol, count: i64) -> Result<Arc<Self>> {
        // After a fork, the lock may be held for ever.
        let mut latest = self.latest_next.try_lock().ok().filter(|_| self.stage < MOST_LINKED_STAGES);
        if let Some(Some((known, next))) = latest.as_deref()
            && *known == count
        {
            return Ok(next.clone());
        }
        ensure!(count >= 0, Value, "measure: the size {symbol} cannot be {count}");
        let mut symbols = self.symbols.clone();
        let before = symbols.insert(symbol.clone(), count).unwrap_or(count);
        ensure!(before == count, Value, "measure: the size {symbol} is {before}, so it cannot be {count}");
        let next = Arc::new(Self::of_stage(&self.schedule, self.stage + 1, symbols)?);
        if let Some(latest) = &mut latest {
            **latest = Some((count, next.clone()));
        }
        Ok(next)
    }

    #[inline]
    pub fn stage(&self) -> &Stage {
        &self.schedule.stages[self.stage]
    }

    fn of_stage(schedule: &Arc<Schedule>, position: usize, symbols: Bindings) -> Result<Self> {
        let stage = &schedule.stages[position];
        let bind_regions = |pair: &[_; 2]| pair.each_ref().map(|region| Self::new(region, &symbols));
        let mut binding = Self {
            schedule: schedule.clone(),
            stage: position,
            types: stage.types.iter().map(|ty| ty.bind(&symbols)).collect(),
            symbolic_ops: stage.symbolic_ops.iter().map(|op| op.bind(&symbols)).collect(),
            regions: stage.regions.iter().map(bind_regions).collect(),
            viewings: (0..stage.view_count).map(|_| OnceLock::new()).collect(),
            nanoseconds: stage.nanoseconds,
            latest_next: Mutex::default(),
            symbols,
        };
        if position == 0 {
            binding.check_usable(&schedule.inputs).map_err(|error| error.within("an input"))?;
        }
        for step in stage.symbolic_steps.iter().map(|&step| &stage.steps[step]) {
            binding.check(step)?;
            let duration = step.nanoseconds(&binding.types, &binding.symbolic_ops);
            binding.nanoseconds = binding.nanoseconds.saturating_add(duration);
        }
        let longer = |pair: &[Result<Self>; 2]| pair.iter().flatten().map(|region| region.nanoseconds).max();
        binding.nanoseconds =
            binding.regions.iter().filter_map(longer).fold(binding.nanoseconds, usize::saturating_add);
        Ok(binding)
    }

    /// What was assumed of symbolic sizes when the graph was built must hold now.
    fn check(&self, step: &Instruction) -> Result<()> {
        let op = match &step.work {
            Work::Op(op) => op,
            Work::SymbolicOp(op) => &self.symbolic_ops[*op],
            _ => return self.check_usable(&step.results).map_err(|error| error.within("a result")),
        };
        let name = op.name();
        let [operands, declared] = step.types(&self.types);
        for (found, declared) in op.infer(&operands)?.iter().zip(declared) {
            ensure!(found == declared, Value, "{name}: with these sizes the result is {found}, not {declared}");
        }
        if let Some(size) = matches!(step.work, Work::SymbolicOp(_)).then(|| op.symbolic_size()).flatten() {
            size.known().map_err(|error| error.within(name))?;
        }
        Ok(())
    }

    /// A list may have items of an impossible type, so long as it stays empty.
    fn check_usable(&self, values: &[Definition]) -> Result<()> {
        values.iter().filter(|value| !value.is_list).try_for_each(|value| {
            let ty = &self.types[value.ty as usize];
            ty.check()?;
            ty.shape.iter().map(Size::known).try_for_each(|size| size.map(drop))
        })
    }
}
