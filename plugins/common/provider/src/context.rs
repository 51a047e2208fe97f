//! A device's tensors, and their ways in and out.

use std::sync::Arc;

use pelton_ir::{DType, GraphBuilder, NodeKind, Op, Result, Shape, TensorType, ensure};
use pelton_planner::{Access, Layout, storage_bytes};

use crate::pool::{Block, Pool};
use crate::program::Program;
use crate::{Backend, Cache, Counters, Exchange, Place};

const MOST_COPIERS: usize = 64;

/// All that is kept for one device, and shared by every instance and thread.
pub struct Context<B: Backend> {
    pub pool: Arc<Pool<B>>,
    /// The programs that copy a tensor of a type into row-major order.
    copiers: Cache<TensorType, Program<B>>,
}

/// Elements on a device. Several tensors may be views of one block.
pub struct Tensor<B: Backend> {
    pub block: Arc<Block<B>>,
    pub dtype: DType,
    pub layout: Layout,
}

impl<B: Backend> Tensor<B> {
    pub fn bytes(&self) -> usize {
        self.layout.count() * self.dtype.bytes()
    }

    /// That of its first element.
    pub fn place(&self) -> Place<'_, B> {
        let offset = if self.bytes() == 0 { 0 } else { self.layout.offset as usize * self.dtype.bytes() };
        Place { buffer: self.block.buffer(), offset }
    }

    fn check_size(&self, given: usize) -> Result<()> {
        ensure!(self.bytes() == given, Value, "the tensor takes {} bytes, not {given}", self.bytes());
        Ok(())
    }
}

impl<B: Backend> Context<B> {
    pub fn open(adapter: &B::Adapter, counters: &Arc<Counters>) -> Result<Self> {
        Ok(Self { pool: Pool::new(B::open(adapter, counters)?, counters), copiers: Cache::new(MOST_COPIERS) })
    }

    pub fn backend(&self) -> &B {
        &self.pool.backend
    }

    pub fn unwritten(&self, dtype: DType, dims: &[usize]) -> Result<Tensor<B>> {
        Ok(Tensor { block: self.pool.take(storage_bytes(dtype, dims)?)?, dtype, layout: Layout::row_major(dims) })
    }

    /// Fills a new row-major tensor.
    pub fn write(&self, tensor: &Tensor<B>, elements: &[u8]) -> Result<()> {
        tensor.check_size(elements.len())?;
        self.pool.counters.uploads.add(1);
        self.backend().write(tensor.place(), elements)
    }

    /// Waits for the elements.
    pub fn read(&self, tensor: &Tensor<B>, elements: &mut [u8]) -> Result<()> {
        tensor.check_size(elements.len())?;
        self.pool.counters.downloads.add(1);
        self.backend().read(self.row_major(tensor)?.place(), elements)
    }

    /// Fills a row-major tensor of this device with one of any.
    pub fn copy(&self, target: &Tensor<B>, from: &Self, source: &Tensor<B>) -> Result<()> {
        target.check_size(source.bytes())?;
        ensure!(target.layout.is_row_major(), Value, "only a row-major tensor can be written into");
        self.backend().copy(target.place(), from.backend(), from.row_major(source)?.place(), source.bytes())
    }

    /// A tensor in another library's memory. The layout's offset counts from `address`.
    pub fn borrow(&self, address: u64, dtype: DType, mut layout: Layout) -> Result<Tensor<B>> {
        if layout.count() == 0 {
            return self.unwritten(dtype, &layout.dims);
        }
        let (size, alignment) = (dtype.bytes() as u64, self.pool.memory.alignment as u64);
        ensure!(address.is_multiple_of(size), Value, "the address {address:#x} is not aligned for {dtype}");
        let reach =
            layout.axes().map(|(len, stride)| (len as u128 - 1) * u128::from(stride.unsigned_abs())).sum::<u128>();
        storage_bytes(dtype, &[usize::try_from(reach + u128::from(alignment)).unwrap_or(usize::MAX)])?;
        let back: i64 = layout.axes().map(|(len, stride)| (len as i64 - 1) * -stride.min(0)).sum();
        let start = address.saturating_sub(back as u64 * size) / alignment * alignment;
        layout.offset = ((address - start) / size) as i64;
        let extent = layout.extent();
        let buffer = self.backend().borrow(start, extent.start * dtype.bytes()..extent.end * dtype.bytes())?;
        Ok(Tensor { block: Arc::new(Block::borrowed(buffer)), dtype, layout })
    }

    pub fn exchange(
        &self,
        kind: &str,
        rank: usize,
        operand: Option<&Tensor<B>>,
        result: Option<&Tensor<B>>,
    ) -> Result<()> {
        let operand = operand.map(|operand| self.row_major(operand)).transpose()?;
        let both = || operand.iter().chain(result);
        let Some(dtype) = both().next().map(|tensor| tensor.dtype) else { return Ok(()) };
        let holder = Box::new(both().map(|tensor| Arc::clone(&tensor.block)).collect::<Vec<_>>());
        let [operand, result] = [operand.as_ref(), result].map(|tensor| tensor.map(|it| (it.place(), it.bytes())));
        self.backend().exchange(Exchange { kind, rank, dtype, operand, result, holder })
    }

    /// The tensor, or a copy if its elements are not in row-major order.
    fn row_major(&self, tensor: &Tensor<B>) -> Result<Tensor<B>> {
        let Tensor { block, dtype, layout } = tensor;
        if layout.is_row_major() {
            return Ok(Tensor { block: Arc::clone(block), dtype: *dtype, layout: layout.clone() });
        }
        let copier = self.copiers.get_or_make(
            TensorType::new(*dtype, layout.dims.iter().copied().collect::<Shape>()),
            |ty| {
                let mut builder = GraphBuilder::default();
                let input = builder.input(ty.clone());
                let outputs = builder.push(NodeKind::Op(Op::Copy), &[input])?;
                Program::new(self, &builder.finish(&outputs), Arc::default())
            },
        )?;
        let host = &|_, _: &_, _: &mut _| unreachable!("a copy has no callback");
        Ok(copier.run(self, &[(tensor, Access::Kept)], &[], host)?.outputs.remove(0))
    }
}
