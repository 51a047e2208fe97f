//! Compiled kernels: those that a device has loaded, and those that are kept on disk for later processes.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};
use std::{env, fs, thread};

use blake3::Hash;
use pelton_ir::Result;
use pelton_printer::cuda::{PRELUDE, Source};
use pelton_provider::{Counters, lock};

use crate::Driver;

/// Past this, a process that adds to the folder first removes the older half of it.
const MOST_STORED_BYTES: u64 = 1 << 30;
const EXTENSION: &str = "kernel";

pub struct Kernels<D: Driver> {
    /// By their text.
    loaded: Mutex<HashMap<String, Arc<D::Function>>>,
    folder: Option<PathBuf>,
}

impl<D: Driver> Kernels<D> {
    pub fn new() -> Self {
        let folder = match env::var_os("PELTON_CUDA_CACHE") {
            Some(given) => (!given.is_empty()).then(|| given.into()),
            None => env::var_os("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .filter(|cache| cache.is_absolute())
                .or_else(|| Some(env::home_dir()?.join(".cache")))
                .map(|cache| cache.join("pelton").join("cuda")),
        };
        Self { loaded: Mutex::default(), folder }
    }

    /// The function of each source. New ones are compiled side by side.
    pub fn get(&self, driver: &D, sources: &[&Source], counters: &Counters) -> Result<Vec<Arc<D::Function>>> {
        let missing: HashMap<_, _> = {
            let loaded = lock(&self.loaded);
            sources.iter().filter(|it| !loaded.contains_key(&it.text)).map(|&it| (&it.text, it)).collect()
        };
        let (missing, next) = (missing.into_values().collect::<Vec<_>>(), AtomicUsize::new(0));
        let work = || {
            while let Some(source) = missing.get(next.fetch_add(1, Relaxed)) {
                // SAFETY: the image is the compiler's, as its checksum shows.
                let function = unsafe { driver.load(&self.image(driver, &source.text)?, &source.name) }?;
                lock(&self.loaded).entry(source.text.clone()).or_insert(Arc::new(function));
                counters.pipelines.add(1);
            }
            Ok(())
        };
        thread::scope(|scope| {
            let count = if missing.len() > 1 {
                missing.len().min(thread::available_parallelism().map_or(1, usize::from))
            } else {
                1
            };
            let helpers: Vec<_> = (1..count)
                .flat_map(|_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work))
                .collect();
            helpers
                .into_iter()
                .fold(work(), |all: Result<()>, it| all.and(it.join().expect("compiling does not panic")))
        })?;
        let loaded = lock(&self.loaded);
        Ok(sources.iter().map(|source| Arc::clone(&loaded[&source.text])).collect())
    }

    /// A folder that cannot be read or written only costs time.
    fn image(&self, driver: &D, text: &str) -> Result<Vec<u8>> {
        let source = format!("{PRELUDE}{text}");
        let name = blake3::Hasher::new().update(driver.compiler().as_bytes()).update(source.as_bytes()).finalize();
        let file = self.folder.as_ref().map(|folder| folder.join(name.to_hex().as_str()).with_extension(EXTENSION));
        if let Some(image) = file.as_deref().and_then(read) {
            return Ok(image);
        }
        driver.compile(&source).inspect(|image| _ = file.map(|file| write(&file, image)))
    }
}

/// A file is the checksum of the image, and then the image. The driver might crash on a damaged one.
fn read(file: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(file).ok()?;
    let (checksum, image) = bytes.split_first_chunk()?;
    (Hash::from_bytes(*checksum) == blake3::hash(image)).then(|| image.to_vec())
}

fn write(file: &Path, image: &[u8]) -> std::io::Result<()> {
    static PRUNED: Once = Once::new();
    let folder = file.parent().expect("it was joined to a folder");
    fs::create_dir_all(folder)?;
    PRUNED.call_once(|| _ = prune(folder));
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(&[blake3::hash(image).as_bytes(), image].concat())?;
    Ok(draft.persist(file).map(drop)?)
}

fn prune(folder: &Path) -> std::io::Result<()> {
    let paths = fs::read_dir(folder)?
        .flatten()
        .map(|entry| entry.path())
        .filter(|it| it.extension() == Some(EXTENSION.as_ref()));
    let mut files: Vec<_> =
        paths.filter_map(|path| path.metadata().and_then(|it| Ok((it.modified()?, it.len(), path))).ok()).collect();
    if files.iter().map(|(_, len, _)| len).sum::<u64>() > MOST_STORED_BYTES {
        files.sort_unstable();
        files[..files.len() / 2].iter().for_each(|(_, _, path)| _ = fs::remove_file(path));
    }
    Ok(())
}
