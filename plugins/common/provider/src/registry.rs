//! The devices of a started plugin.

use std::sync::{Arc, Mutex};

use pelton_ir::{Result, error};

use crate::context::Context;
use crate::{Backend, Counters, lock};

pub struct Registry<B: Backend>(Vec<Entry<B>>);

struct Entry<B: Backend> {
    adapter: B::Adapter,
    counters: Arc<Counters>,
    context: Mutex<Option<Arc<Context<B>>>>,
}

impl<B: Backend> Registry<B> {
    pub(crate) fn discover() -> Result<Self> {
        let entry = |adapter| Entry { adapter, counters: Arc::default(), context: Mutex::default() };
        Ok(Self(B::discover()?.into_iter().map(entry).collect()))
    }

    pub(crate) fn count(&self) -> usize {
        self.0.len()
    }

    fn entry(&self, index: usize) -> Result<&Entry<B>> {
        self.0.get(index).ok_or_else(|| error!(Index, "there is no GPU {index}; there are {}", self.0.len()))
    }

    pub fn adapter(&self, index: usize) -> Result<&B::Adapter> {
        Ok(&self.entry(index)?.adapter)
    }

    pub(crate) fn counters(&self, index: usize) -> Result<&Counters> {
        Ok(&self.entry(index)?.counters)
    }

    /// Opens the device, unless it is open.
    pub(crate) fn context(&self, index: usize) -> Result<Arc<Context<B>>> {
        let Entry { adapter, counters, context } = self.entry(index)?;
        let mut context = lock(context);
        let open = context.take().map_or_else(|| Context::open(adapter, counters).map(Arc::new), Ok)?;
        Ok(Arc::clone(context.insert(open)))
    }

    pub fn with_device<R>(&self, index: usize, work: impl FnOnce(&B) -> Result<R>) -> Result<R> {
        work(self.context(index)?.backend())
    }
}
