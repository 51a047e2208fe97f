//! Launches that are ready to run. From its second run on, a row of kernels is one CUDA graph, in which each kernel waits
//! only for those whose memory it shares. Where a run has other buffers than the last, only their nodes are changed.
//!
//! A graph is built node by node, and never by capturing a stream: while any stream of the process is being captured,
//! another library's call to synchronize the device fails. So the library's products run between the graphs.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pelton_ir::Result;
use pelton_planner::kernel::Gemm;
use pelton_planner::{View, Work};
use pelton_printer::cuda::Source;
use pelton_provider::lock;

use crate::Cuda;
use crate::driver::{self, Address, Call, Driver, Matrix};

/// Fewer kernels are as quickly launched one by one.
const FEWEST_NODES: usize = 4;
const ALIGNMENT: usize = 16;

pub struct Sequence<D: Driver>(Vec<Piece<D>>);

enum Piece<D: Driver> {
    Kernels(Vec<Node<D>>, Mutex<Replay<D>>),
    /// With the place and the byte in that of `A`, `B`, the bias and `D`.
    Product(D::Product, [Option<(usize, usize)>; 4]),
}

struct Node<D: Driver> {
    function: Arc<D::Function>,
    /// Without its text.
    source: Source,
    /// The place of each of its arrays.
    slots: Vec<usize>,
}

enum Replay<D: Driver> {
    Unused,
    UsedOnce,
    /// With the pointers that each node has.
    Built(D::Graph, Vec<Vec<Address>>),
}

impl<D: Driver> Sequence<D> {
    pub fn new(device: &Cuda<D>, works: &[Work], slots: &[usize], allows_tf32: bool) -> Result<Self> {
        let sources = works.iter().map(Source::new).collect::<Result<Vec<_>>>()?;
        let all: Vec<_> = sources.iter().flatten().collect();
        let (mut functions, mut pieces) =
            (device.kernels.get(&device.driver, &all, &device.counters)?.into_iter(), Vec::new());
        for (work, source) in works.iter().zip(sources) {
            if let Work::Gemm(gemm) = work {
                let Gemm { operands: [left, right], bias, target } = gemm;
                let place = |view: &View| (slots[view.storage], view.bytes().start);
                let places = [Some(right), Some(left), bias.as_ref(), Some(target)].map(|view| view.map(place));
                pieces.push(Piece::Product(device.driver.product(&describe(gemm, allows_tf32))?, places));
            }
            let Some((source, function)) = source.and_then(|source| Some((source, functions.next()?))) else {
                continue;
            };
            let slots = source.arrays.iter().map(|array| slots[array.storage]).collect();
            let node = Node { function, source: Source { text: String::new(), ..source }, slots };
            match pieces.last_mut() {
                Some(Piece::Kernels(nodes, _)) => nodes.push(node),
                _ => pieces.push(Piece::Kernels(vec![node], Mutex::new(Replay::Unused))),
            }
        }
        Ok(Self(pieces))
    }

    /// # Safety
    /// There is an address for each slot, of memory that is as large as the plan has it.
    pub unsafe fn run(&self, device: &Cuda<D>, addresses: &[Address]) -> Result<()> {
        let Cuda { driver, counters, .. } = device;
        for piece in &self.0 {
            // SAFETY: as the caller promises. A node's arguments were printed together with its function.
            let (dispatches, submissions) = unsafe {
                match piece {
                    Piece::Product(product, places) => {
                        driver.multiply(
                            product,
                            places.map(|it| it.map_or(0, |(slot, byte)| addresses[slot] + byte as u64)),
                        )?;
                        (1, 1)
                    }
                    Piece::Kernels(nodes, replay)
                        if nodes.len() >= FEWEST_NODES && lock(replay).run(driver, nodes, addresses)? =>
                    {
                        (nodes.len(), 1)
                    }
                    Piece::Kernels(nodes, _) => {
                        nodes.iter().try_for_each(|node| {
                            driver.launch(&node.call(&node.pointers(addresses).collect::<Vec<_>>()))
                        })?;
                        (nodes.len(), nodes.len())
                    }
                }
            };
            counters.dispatches.add(dispatches);
            counters.submissions.add(submissions);
        }
        Ok(())
    }
}

impl<D: Driver> Node<D> {
    fn pointers(&self, addresses: &[Address]) -> impl Iterator<Item = Address> {
        self.slots.iter().map(|&slot| addresses[slot])
    }

    fn call<'a>(&'a self, pointers: &'a [Address]) -> Call<'a, D> {
        let Source { blocks, threads, parameters, .. } = &self.source;
        Call { function: &self.function, blocks: *blocks, threads: *threads, pointers, words: parameters }
    }
}

impl<D: Driver> Replay<D> {
    /// Tells whether it has run the nodes. Without a graph, as when there is no memory for one, the caller launches them.
    ///
    /// # Safety
    /// As for [`Sequence::run`].
    unsafe fn run(&mut self, driver: &D, nodes: &[Node<D>], addresses: &[Address]) -> Result<bool> {
        if let Self::UsedOnce = self {
            let pointers: Vec<Vec<_>> = nodes.iter().map(|node| node.pointers(addresses).collect()).collect();
            let (calls, earlier) = (nodes.iter().zip(&pointers).map(|(node, it)| node.call(it)), dependencies(nodes));
            // SAFETY: as the caller promises.
            let graph = unsafe { driver.graph(&calls.zip(earlier.iter().map(Vec::as_slice)).collect::<Vec<_>>()) };
            *self = match graph {
                Err(error) if error.kind() == pelton_ir::ErrorKind::Memory => return Ok(false),
                graph => Self::Built(graph?, pointers),
            };
        }
        let Self::Built(graph, known) = self else {
            *self = Self::UsedOnce;
            return Ok(false);
        };
        for (at, (node, known)) in nodes.iter().zip(known).enumerate() {
            if !node.pointers(addresses).eq(known.iter().copied()) {
                let pointers: Vec<_> = node.pointers(addresses).collect();
                // SAFETY: as the caller promises.
                unsafe { driver.patch(graph, at, &node.call(&pointers)) }?;
                *known = pointers;
            }
        }
        // SAFETY: every node now has this run's pointers.
        unsafe { driver.replay(graph) }.map(|()| true)
    }
}

/// For each node, the earlier ones that write what it uses, or read what it writes.
fn dependencies<D: Driver>(nodes: &[Node<D>]) -> Vec<Vec<usize>> {
    let mut uses = HashMap::<usize, Vec<(Range<usize>, bool, usize)>>::new();
    let of_node = |(at, node): (usize, &Node<D>)| {
        let mut earlier = Vec::new();
        for (array, &slot) in node.source.arrays.iter().zip(&node.slots) {
            let (uses, own) = (uses.entry(slot).or_default(), &array.bytes);
            uses.retain(|(bytes, is_written, user)| {
                if bytes.start < own.end && own.start < bytes.end && (*is_written || array.is_written) {
                    earlier.push(*user);
                }
                // Whatever must follow a use that this write covers will follow the write.
                !(array.is_written && own.start <= bytes.start && bytes.end <= own.end)
            });
            uses.push((own.clone(), array.is_written, at));
        }
        earlier.sort_unstable();
        earlier.dedup();
        earlier
    };
    nodes.iter().enumerate().map(of_node).collect()
}

/// A row-major product is the column-major one of the same matrices in the other order.
fn describe(Gemm { operands: [left, right], bias, target }: &Gemm, allows_tf32: bool) -> driver::Gemm {
    let matrix = |view: &View| {
        let [batch_stride, down, across] = [0, 1, 2].map(|axis| view.layout.strides[axis] as usize);
        let is_transposed = across != 1 || down < view.dims()[2];
        let alignment = 1 << (view.bytes().start | ALIGNMENT).trailing_zeros();
        Matrix { is_transposed, leading: if is_transposed { across } else { down }, batch_stride, alignment }
    };
    let (&[batch, n, m], k) = (target.dims(), left.dims()[2]) else { unreachable!("a product has three axes") };
    driver::Gemm {
        dtype: target.dtype,
        m,
        n,
        k,
        batch,
        operands: [right, left].map(matrix),
        has_bias: bias.is_some(),
        allows_tf32,
    }
}
