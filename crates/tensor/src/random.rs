//! The random stream. Its state is an ordinary tensor: a key, and an offset that each draw advances by one.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use pelton_ir::{DType, Distribution, Op, Result, TensorType, ensure};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::lock;

use crate::{Handle, Tensor, trace};

/// Forks since the stream was seeded, which tells the children's streams apart.
static FORKS: AtomicU64 = AtomicU64::new(0);

fn pair(key: u64, offset: u64) -> Result<Tensor> {
    Tensor::from_slice(&[key, offset], [2usize])
}

fn stream() -> Result<&'static Handle> {
    static STREAM: OnceLock<Result<Handle>> = OnceLock::new();
    let unseeded = || pair(RandomState::new().hash_one(()), 0).map(Handle::global);
    STREAM.get_or_init(unseeded).as_ref().map_err(Clone::clone)
}

pub fn seed(seed: u64) -> Result<()> {
    set_state(&pair(seed, 0)?)
}

pub fn state() -> Result<Tensor> {
    Ok(stream()?.get())
}

pub fn set_state(state: &Tensor) -> Result<()> {
    let expected = TensorType::new(DType::U64, [2usize]);
    ensure!(*state.ty() == expected, Value, "the random state is {expected}, not {}", state.ty());
    state.wait()?;
    FORKS.store(0, Relaxed);
    stream()?.assign(state)
}

pub fn draw(distribution: Distribution, ty: TensorType) -> Result<Tensor> {
    static DRAWING: ProcessLocal<Mutex<()>> = ProcessLocal::new();
    ensure!(!trace::is_active(), Unsupported, "a trace cannot advance the random stream");
    let (stream, step) = (stream()?, pair(0, 1)?);
    let alone = lock(DRAWING.get());
    let state = stream.get();
    stream.store(state.add(&step)?);
    drop(alone);
    state.then(&Op::Random { distribution, ty })
}

/// Call it before each fork.
pub fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Gives a child a stream of its own, which follows from the parent's and from how many children came before.
pub fn branch_in_child() -> Result<()> {
    let words = state()?.to_vec::<u64>()?.into_iter().chain([FORKS.load(Relaxed)]);
    seed(words.fold(0, |key, word| split_mix(key ^ word)))
}

/// One step of SplitMix64.
fn split_mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
