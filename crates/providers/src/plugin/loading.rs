//! Opening a plugin's file, once however often it is asked for, and closing them all at exit.

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use pelton_abi::{PELTON_ABI_VERSION, PeltonEntry, PeltonPlugin};
use pelton_ir::{Error, Result, bail, ensure, error};
use pelton_runtime::fork;
use pelton_runtime::sync::lock;

use super::Library;

pub const DEFAULT_ENTRY: &str = "pelton_plugin";

struct Loaded {
    /// By the address of the plugin's table. An entry stays until its library has been closed.
    libraries: Vec<(usize, Weak<Library>)>,
    /// Those that did not survive a fork. They stay in memory, and must not be started again.
    lost: Vec<(usize, Error)>,
    has_shut_down: bool,
}

static LOADED: Mutex<Loaded> = Mutex::new(Loaded { libraries: Vec::new(), lost: Vec::new(), has_shut_down: false });

/// Reads the plugin's table, without starting it.
pub fn open(path: &Path, entry: &str) -> Result<Arc<Library>> {
    ensure!(!lock(&LOADED).has_shut_down, Runtime, "no plugin can be loaded while the process is exiting");
    // The system would search for a relative name in folders of its own.
    let path = path.canonicalize().map_err(|reason| error!(Runtime, "the file cannot be opened: {reason}"))?;
    ensure!(path.is_file(), Runtime, "it is not a file");
    let code = load(&path).map_err(|reason| error!(Runtime, "the library cannot be loaded: {reason}"))?;
    // SAFETY: an entry has this type.
    let Ok(Some(entry)) = unsafe { code.get::<PeltonEntry>(entry.as_bytes()) }.map(|symbol| *symbol) else {
        bail!(Runtime, "the library has no symbol {entry:?}");
    };
    // SAFETY: the entry gives null or a table.
    let (address, table) = unsafe {
        let table = entry();
        (table.addr(), read_table(table)?)
    };
    loop {
        let mut loaded = lock(&LOADED);
        if let Some((_, why)) = loaded.lost.iter().find(|(known, _)| *known == address) {
            return Err(why.clone());
        }
        match loaded.libraries.iter().find(|(known, _)| *known == address).map(|(_, library)| library.upgrade()) {
            Some(Some(library)) => return Ok(library),
            // Another thread is closing it, and it must stop before it starts again.
            Some(None) => drop((loaded, std::thread::yield_now())),
            None => {
                let library = Arc::new(Library::new(code, address, table)?);
                loaded.libraries.push((address, Arc::downgrade(&library)));
                return Ok(library);
            }
        }
    }
}

/// Binding all symbols now makes a missing one an error here, and not a crash later.
#[cfg(unix)]
fn load(path: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    // SAFETY: running its initializers is what the user has asked for.
    unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map(Into::into)
}

#[cfg(not(unix))]
fn load(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: running its initializers is what the user has asked for.
    unsafe { libloading::Library::new(path) }
}

/// The fields that an older plugin lacks are zero, and those that a newer one adds are left out.
///
/// # Safety
/// `table` is null, or begins with its size and its version.
unsafe fn read_table(table: *const PeltonPlugin) -> Result<PeltonPlugin> {
    ensure!(!table.is_null(), Runtime, "its entry function gave no table");
    // SAFETY: no more is read than the table has, and zero is a valid value of every field.
    unsafe {
        let (size, version) = ((&raw const (*table).size).read(), (&raw const (*table).abi_version).read());
        ensure!(
            version == PELTON_ABI_VERSION,
            Runtime,
            "it was built for version {version} of the plugin ABI, but this Pelton has version {PELTON_ABI_VERSION}"
        );
        let mut copy: PeltonPlugin = std::mem::zeroed();
        let whole_fields =
            size.min(size_of::<PeltonPlugin>()) / align_of::<PeltonPlugin>() * align_of::<PeltonPlugin>();
        table.cast::<u8>().copy_to_nonoverlapping((&raw mut copy).cast(), whole_fields);
        Ok(copy)
    }
}

pub(super) fn forget(address: usize, loss: Option<Error>) {
    let mut loaded = lock(&LOADED);
    loaded.libraries.retain(|(known, _)| *known != address);
    loaded.lost.extend(loss.map(|why| (address, why)));
}

/// Lets queued work finish, releases what the plugins have made, and then unloads them. Later use is an error.
pub fn shut_down() -> Result<()> {
    let libraries: Vec<_> = {
        let mut loaded = lock(&LOADED);
        loaded.has_shut_down = true;
        loaded.libraries.iter().filter_map(|(_, library)| library.upgrade()).collect()
    };
    if libraries.is_empty() {
        return Ok(());
    }
    // If work is left, the plugins stay as they are, since they may be running.
    let drained = fork::close_gate_to_exit();
    if matches!(drained, Ok(true)) {
        libraries.iter().for_each(|library| library.release_all());
        libraries.iter().for_each(|library| library.unload());
    }
    fork::open_gate();
    Ok(drained.map(drop)?)
}
