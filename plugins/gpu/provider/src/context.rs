//! All that is kept for one device, and shared by every instance and thread.

use std::sync::Arc;

use pelton_gpu_generator::Layout;
use pelton_gpu_generator::wgsl::Limits;
use pelton_ir::{DType, ErrorKind, Result};

use crate::adapters::Adapter;
use crate::batches::Batches;
use crate::cache::Cache;
use crate::gpu::Gpu;
use crate::pipelines::Pipeline;
use crate::pool::{Block, Pool};

const MOST_PIPELINES: usize = 2048;

pub struct Context {
    pub gpu: Gpu,
    pub limits: Limits,
    pub batches: Batches,
    /// By their source.
    pub pipelines: Cache<String, Pipeline>,
    pool: Arc<Pool>,
}

/// Elements on a device. Several tensors may be views of one block.
#[derive(Clone)]
pub struct Tensor {
    pub block: Arc<Block>,
    pub dtype: DType,
    pub layout: Layout,
}

impl Context {
    pub fn open(adapter: &Adapter) -> Result<Self> {
        let gpu = Gpu::open(adapter)?;
        let (batches, pipelines, pool) = (Batches::new(&gpu), Cache::new(MOST_PIPELINES), Pool::new(&gpu));
        Ok(Self { limits: adapter.limits(), gpu, batches, pipelines, pool })
    }

    pub fn allocate(&self, bytes: usize) -> Result<Arc<Block>> {
        match self.pool.take(bytes) {
            Err(error) if error.kind() == ErrorKind::Memory => self.empty_cache().and_then(|()| self.pool.take(bytes)),
            outcome => outcome,
        }
        .map(Arc::new)
    }

    /// The driver gets a buffer back only when the commands that use it have finished.
    pub fn empty_cache(&self) -> Result<()> {
        self.pool.empty();
        self.batches.finish()
    }
}
