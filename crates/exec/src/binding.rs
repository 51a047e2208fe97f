//! Binds a schedule: gives its symbols values, and checks that those suit it.

use std::sync::{Arc, Mutex};

use pelton_ir::{Bindings, Result, Size, Symbol, TensorType, ensure};

use crate::interpreter::Regions;
use crate::schedule::Stage;
use crate::{Backend, Definition, Schedule, Work};

/// At most this many stages remember the binding of the next one, since dropping such a chain recurses.
const MOST_LINKED_STAGES: usize = 128;

/// One stage of a schedule, for one set of sizes.
pub struct Binding<B: Backend> {
    pub schedule: Arc<Schedule<B>>,
    /// The stage's rough duration, or `usize::MAX` if that is unknown.
    pub nanoseconds: usize,
    stage: usize,
    pub(crate) sizes: Sizes,
    /// One entry for each instruction of the stage.
    pub(crate) steps: Vec<BoundStep<B>>,
    /// The count that the stage measured last, and the next stage's binding for that count.
    latest_next: Mutex<Option<(i64, Arc<Self>)>>,
}

pub(crate) struct BoundStep<B: Backend> {
    pub kernel: B::Bound,
    pub regions: Option<Box<Regions<B>>>,
    nanoseconds: usize,
}

/// The values of the symbols, and a stage's table of types with those values put in.
pub struct Sizes {
    pub symbols: Bindings,
    pub types: Vec<TensorType>,
}

impl Sizes {
    #[inline]
    pub fn type_of(&self, value: Definition) -> &TensorType {
        &self.types[value.ty as usize]
    }

    fn changes_from(&self, other: &Self) -> Vec<bool> {
        self.types.iter().zip(&other.types).map(|(own, other)| own != other).collect()
    }

    /// Refuses results with a size that is negative, too large or still symbolic.
    pub fn check_results(&self, results: &[Definition]) -> Result<()> {
        self.check_usable(results).map_err(|error| error.within("a result"))
    }

    /// Lists are not checked, since a list may have items of an impossible type so long as it stays empty.
    fn check_usable(&self, values: &[Definition]) -> Result<()> {
        values.iter().filter(|value| !value.is_list).map(|&value| self.type_of(value)).try_for_each(|ty| {
            ty.check()?;
            ty.shape.iter().map(Size::known).try_for_each(|size| size.map(drop))
        })
    }
}

impl<B: Backend> Binding<B> {
    /// Binds the first stage. The later ones are bound as the program runs.
    pub fn new(schedule: &Arc<Schedule<B>>, symbols: &Bindings) -> Result<Self> {
        Self::of_stage(schedule, 0, symbols.clone(), None)
    }

    /// For other symbols. Only the steps that those change are bound again, which for a decoder's next token are few.
    pub fn rebound(&self, symbols: &Bindings) -> Result<Self> {
        Self::of_stage(&self.schedule, self.stage, symbols.clone(), Some(self))
    }

    /// Whether each step's results have the sizes that they have in the other binding of the same stage.
    pub fn has_results_of(&self, other: &Self) -> bool {
        let mut results = self.stage().steps.iter().flat_map(|step| &step.results);
        let is_changed = self.sizes.changes_from(&other.sizes);
        !results.any(|result| is_changed[result.ty as usize])
    }

    /// Binds the next stage, once this one has measured `symbol`.
    pub(crate) fn next(&self, symbol: &Symbol, count: i64) -> Result<Arc<Self>> {
        // The lock is only tried, because after a fork a thread that no longer exists may hold it.
        let mut latest = self.latest_next.try_lock().ok().filter(|_| self.stage < MOST_LINKED_STAGES);
        if let Some(Some((known, next))) = latest.as_deref()
            && *known == count
        {
            return Ok(next.clone());
        }
        ensure!(count >= 0, Value, "measure: the size {symbol} cannot be {count}");
        let mut symbols = self.sizes.symbols.clone();
        let before = symbols.insert(symbol.clone(), count).unwrap_or(count);
        ensure!(before == count, Value, "measure: the size {symbol} is {before}, so it cannot be {count}");
        let next = Arc::new(Self::of_stage(&self.schedule, self.stage + 1, symbols, None)?);
        if let Some(latest) = &mut latest {
            **latest = Some((count, next.clone()));
        }
        Ok(next)
    }

    #[inline]
    pub(crate) fn stage(&self) -> &Stage<B> {
        &self.schedule.stages[self.stage]
    }

    fn of_stage(
        schedule: &Arc<Schedule<B>>,
        position: usize,
        symbols: Bindings,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let stage = &schedule.stages[position];
        let sizes = Sizes { types: stage.types.iter().map(|ty| ty.bind(&symbols)).collect(), symbols };
        if position == 0 {
            sizes.check_usable(&schedule.inputs).map_err(|error| error.within("an input"))?;
        }
        let blank = |_| BoundStep::<B> { kernel: B::Bound::default(), regions: None, nanoseconds: 0 };
        let (mut steps, mut nanoseconds): (Vec<_>, _) = (stage.steps.iter().map(blank).collect(), stage.nanoseconds);
        let earlier = earlier.map(|earlier| (&earlier.steps, sizes.changes_from(&earlier.sizes)));
        for &at in &stage.steps_to_bind {
            let (step, bound) = (&stage.steps[at], &mut steps[at]);
            let mut types = step.operands.iter().map(|it| it.ty).chain(step.results.iter().map(|it| it.ty));
            if let (Work::Kernel(kernel), Some((earlier, is_changed))) = (&step.work, &earlier)
                && !types.any(|ty| is_changed[ty as usize])
                && let Some(kernel) = B::carry_over(kernel, &earlier[at].kernel, &sizes)
            {
                (bound.kernel, bound.nanoseconds) = (kernel, earlier[at].nanoseconds);
                nanoseconds = nanoseconds.saturating_add(bound.nanoseconds);
                continue;
            }
            match &step.work {
                Work::Kernel(kernel) => bound.kernel = B::bind(kernel, step, &sizes)?,
                _ => sizes.check_results(&step.results)?,
            }
            if let Some(regions) = step.work.regions() {
                let regions = regions.each_ref().map(|region| Self::new(region, &sizes.symbols));
                let longer = regions.iter().flatten().map(|region| region.nanoseconds).max();
                nanoseconds = nanoseconds.saturating_add(longer.unwrap_or(0));
                bound.regions = Some(Box::new(regions));
            }
            bound.nanoseconds = step.nanoseconds(&bound.kernel, &sizes.types);
            nanoseconds = nanoseconds.saturating_add(bound.nanoseconds);
        }
        let (schedule, latest_next) = (schedule.clone(), Mutex::default());
        Ok(Self { schedule, nanoseconds, stage: position, sizes, steps, latest_next })
    }
}
