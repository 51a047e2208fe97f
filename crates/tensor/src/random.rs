//! The random stream. Its state is an ordinary tensor: a key, and an offset that each draw advances by one.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pelton_device::DeviceHandle;
use pelton_ir::{BinaryOp, DType, Distribution, Op, Result, TensorType, ensure};

use crate::slot::Slot;
use crate::{Handle, Tensor};

/// Forks since the stream was seeded, which tells the children's streams apart.
static FORKS: AtomicU64 = AtomicU64::new(0);

fn pair(key: u64, offset: u64) -> Result<Tensor> {
    Tensor::from_slice(&[key, offset], [2usize])
}

/// The handle that holds the state.
pub fn stream() -> Result<&'static Handle> {
    static STREAM: OnceLock<Result<Handle>> = OnceLock::new();
    STREAM.get_or_init(|| own_stream(RandomState::new().hash_one(()))).as_ref().map_err(Clone::clone)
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
    if !crate::trace::is_active() {
        state.wait()?;
    }
    FORKS.store(0, Relaxed);
    stream()?.assign(state)
}

/// A stream apart from the process's.
pub fn own_stream(seed: u64) -> Result<Handle> {
    Ok(Slot::new(pair(seed, 0)?, 0).into())
}

pub fn draw(distribution: Distribution, ty: TensorType, device: &DeviceHandle) -> Result<Tensor> {
    draw_from(stream()?, distribution, ty, device)
}

/// The state stays on the host, so that all devices draw from one stream.
pub fn draw_from(stream: &Handle, distribution: Distribution, ty: TensorType, device: &DeviceHandle) -> Result<Tensor> {
    let op = Op::Random { distribution, ty };
    op.infer(&[&TensorType::new(DType::U64, [2usize])])?;
    advance(stream)?.to_device(device)?.then(&op)
}

/// The state for one draw, which no other draw gets.
pub(crate) fn advance(stream: &Handle) -> Result<Tensor> {
    let (step, mut state) = (pair(0, 1)?, None);
    Handle::update_all(&[stream], true, &Op::Binary(BinaryOp::Add), &[&step], |old| state = old.first().cloned())?;
    Ok(state.expect("an update shows the old value"))
}

/// Call it before each fork.
pub fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// Gives a child a stream of its own, which follows from the parent's and from how many children came before.
pub fn branch_in_child() -> Result<()> {
    crate::trace::outside(|| {
        // Work that the fork could not wait for may have left no state.
        let words = state()?.to_vec::<u64>().unwrap_or_else(|_| vec![std::process::id().into()]);
        seed(words.into_iter().chain([FORKS.load(Relaxed)]).fold(0, |key, word| split_mix(key ^ word)))
    })
}

/// One step of SplitMix64.
fn split_mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
