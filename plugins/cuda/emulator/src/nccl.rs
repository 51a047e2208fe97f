//! Stands in for NCCL, through the files of a folder. As there, every exchange holds up a rank until the others take part.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use pelton_cuda_provider::driver::{Collective, Message, UniqueId};
use pelton_ir::{DType, Error, Reduction, Result, bail, ensure, error};

/// NCCL would wait forever.
const PATIENCE: Duration = Duration::from_secs(60);

fn failed(cause: impl std::fmt::Display) -> Error {
    error!(Runtime, "the emulated NCCL failed: {cause}")
}

/// The name of a new folder.
pub fn unique_id() -> Result<UniqueId> {
    let (folder, mut id) = (tempfile::tempdir().map_err(failed)?.keep(), [0; _]);
    let name = folder.file_name().expect("it has a name").as_encoded_bytes();
    id[..name.len()].copy_from_slice(name);
    Ok(id)
}

pub struct Communicator {
    folder: PathBuf,
    rank: usize,
    pub size: usize,
    /// By the other rank and by whether they were sent there, how many messages there have been.
    counts: HashMap<(usize, bool), usize>,
}

impl Communicator {
    pub fn join(id: &UniqueId, rank: usize, size: usize, uuid: [u8; 16]) -> Result<Self> {
        let folder = std::env::temp_dir().join(String::from_utf8_lossy(id).trim_end_matches('\0'));
        let mut own = Self { folder, rank, size, counts: HashMap::new() };
        let is_alone = own.gather("join", &uuid)?.iter().filter(|other| **other == uuid).count() == 1;
        ensure!(is_alone, Runtime, "NCCL refuses two ranks on one GPU");
        Ok(own)
    }

    /// Takes the bytes of the source, and gives those of the target if it is written.
    pub fn exchange(
        &mut self,
        &Message { collective, dtype, count, .. }: &Message,
        source: &[u8],
    ) -> Result<Option<Vec<u8>>> {
        let (label, bytes) = (format!("{collective:?} of {count} {dtype}"), count * dtype.bytes());
        Ok(match collective {
            Collective::Send { to } => {
                self.post(to, &format!("{bytes} bytes"), source)?;
                self.fetch(to, "received").map(|_| None)?
            }
            Collective::Receive { from } => {
                let received = self.fetch(from, &format!("{bytes} bytes"))?;
                self.post(from, "received", &[]).map(|()| Some(received))?
            }
            Collective::AllGather => Some(self.gather(&label, source)?.concat()),
            Collective::Broadcast { root } => Some(self.gather(&label, source)?.swap_remove(root)),
            Collective::AllReduce(reduction) => Some(combined(&self.gather(&label, source)?, dtype, reduction)?),
            Collective::ReduceScatter => Some(
                combined(&self.gather(&label, source)?, dtype, Reduction::Sum)?[self.rank * bytes..][..bytes].to_vec(),
            ),
            Collective::Reduce { root } => {
                Some(combined(&self.gather(&label, source)?, dtype, Reduction::Sum)?).filter(|_| root == self.rank)
            }
        })
    }

    fn gather(&mut self, label: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        (0..self.size).try_for_each(|to| self.post(to, label, own))?;
        (0..self.size).map(|from| self.fetch(from, label)).collect()
    }

    /// The file of the next message between two ranks.
    fn next(&mut self, from: usize, to: usize, is_sent: bool) -> PathBuf {
        let count = self.counts.entry((from + to - self.rank, is_sent)).or_default();
        *count += 1;
        self.folder.join(format!("{from}-{to}-{count}"))
    }

    fn post(&mut self, to: usize, label: &str, bytes: &[u8]) -> Result<()> {
        let file = self.next(self.rank, to, true);
        fs::write(file.with_extension("draft"), [label.as_bytes(), b"\n", bytes].concat()).map_err(failed)?;
        fs::rename(file.with_extension("draft"), file).map_err(failed)
    }

    fn fetch(&mut self, from: usize, label: &str) -> Result<Vec<u8>> {
        let (file, began) = (self.next(from, self.rank, false), Instant::now());
        while !file.exists() {
            ensure!(began.elapsed() < PATIENCE, Runtime, "rank {} would wait forever at {label}", self.rank);
            std::thread::sleep(Duration::from_millis(1));
        }
        let message = fs::read(&file).and_then(|message| fs::remove_file(file).map(|()| message)).map_err(failed)?;
        let bytes = message.strip_prefix(format!("{label}\n").as_bytes());
        Ok(bytes.ok_or_else(|| failed(format!("rank {from} is not at {label}")))?.to_vec())
    }
}

fn combined(all: &[Vec<u8>], dtype: DType, reduction: Reduction) -> Result<Vec<u8>> {
    macro_rules! fold {
        ($type:ty, $add:expr, $multiply:expr) => {{
            let combine: fn($type, $type) -> $type = match reduction {
                Reduction::Sum => $add,
                Reduction::Prod => $multiply,
                Reduction::Max => <$type>::max,
                Reduction::Min => <$type>::min,
            };
            let number =
                |bytes: &Vec<u8>, at: usize| bytemuck::pod_read_unaligned::<$type>(&bytes[at..at + dtype.bytes()]);
            let total =
                |at| all.iter().map(|bytes| number(bytes, at)).reduce(combine).expect("there is a rank").to_ne_bytes();
            (0..all[0].len()).step_by(dtype.bytes()).flat_map(total).collect()
        }};
        ($type:ty) => {
            fold!($type, <$type>::wrapping_add, <$type>::wrapping_mul)
        };
    }
    Ok(match dtype {
        DType::I8 => fold!(i8),
        DType::U8 => fold!(u8),
        DType::I32 => fold!(i32),
        DType::U32 => fold!(u32),
        DType::I64 => fold!(i64),
        DType::U64 => fold!(u64),
        DType::F32 => fold!(f32, |a, b| a + b, |a, b| a * b),
        DType::F64 => fold!(f64, |a, b| a + b, |a, b| a * b),
        _ => bail!(Unsupported, "Pelton widens {dtype} before NCCL combines it"),
    })
}
