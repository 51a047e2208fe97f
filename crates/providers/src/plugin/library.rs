//! A loaded plugin and all that it has made. Every call goes through here, so that none reaches a plugin that has not
//! started, has been closed, or has not survived a fork.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use pelton_abi::{PeltonDevice, PeltonPlugin};
use pelton_device::Stream;
use pelton_ir::{Error, Result, ensure, error};
use pelton_runtime::fork::{ProcessLocal, generation};
use pelton_runtime::sync::lock;

use super::loading;
use super::status::{checked, with_text};

const MOST_DEVICES: usize = 4096;
const NANOSECONDS_PER_WAIT: u64 = 100_000_000;

/// It is unloaded when the last instance, buffer and program is gone.
pub struct Library {
    table: Shared<PeltonPlugin>,
    address: usize,
    code: Mutex<Option<libloading::Library>>,
    /// Set once it has started.
    devices: OnceLock<Vec<Context>>,
    state: Mutex<State>,
    is_idle: Condvar,
}

/// What the ABI lets any thread use.
#[derive(Clone, Copy)]
pub(super) struct Shared<T>(pub T);

// SAFETY: the ABI requires that of a plugin's table and of all that it makes.
unsafe impl<T> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<T> {}

/// One device, for all instances.
struct Context {
    raw: Mutex<Option<Shared<*mut PeltonDevice>>>,
    stream: Arc<Stream>,
    tickets: ProcessLocal<Tickets>,
}

#[derive(Default)]
struct Tickets {
    latest: AtomicU64,
    /// All up to this one are done, or have failed.
    reached: AtomicU64,
    /// The first of `wait`, until [`Library::finish`] gives it.
    failure: Mutex<Option<Error>>,
}

#[derive(Default)]
struct State {
    calls: usize,
    /// Of the process in which the plugin was last called.
    generation: u32,
    standing: Standing,
    objects: BTreeMap<Key, Shared<(*mut PeltonDevice, *mut c_void)>>,
    made: u64,
}

#[derive(Default)]
enum Standing {
    #[default]
    Usable,
    /// By a fork. It may not even be told to release anything.
    Lost(Error),
    Closed,
}

/// In the order in which they are released.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Program,
    Buffer,
    Instance,
}

type Key = (Kind, u64);

/// While it lasts, the plugin stays loaded and what it has made stays valid.
pub(super) struct Call<'a>(&'a Library);

/// Something that the plugin has made, and that it releases when this is dropped.
pub(super) struct Owned<T> {
    pub library: Arc<Library>,
    raw: Shared<*mut T>,
    key: Key,
}

macro_rules! required {
    ($table:expr, $($function:ident),+) => {
        [$((stringify!($function), $table.$function.is_some())),+]
    };
}

/// A function of the table that [`Library::new`] has found there.
macro_rules! function {
    ($call:expr, $name:ident) => {
        $call.table().$name.expect("loading has checked the table")
    };
}
pub(super) use function;

impl Library {
    pub(super) fn new(code: libloading::Library, address: usize, table: PeltonPlugin) -> Result<Self> {
        let functions = required!(
            table,
            start,
            open_device,
            close_device,
            create_instance,
            destroy_instance,
            upload,
            download,
            release_buffer,
            supports,
            compile,
            release_program,
            run
        );
        let missing: Vec<_> = functions.iter().filter(|(_, is_there)| !is_there).map(|(name, _)| *name).collect();
        ensure!(missing.is_empty(), Runtime, "its table of {} bytes lacks {}", table.size, missing.join(", "));
        let state = Mutex::new(State { generation: generation(), ..State::default() });
        let (table, code) = (Shared(table), Mutex::new(Some(code)));
        Ok(Self { table, address, code, devices: OnceLock::new(), state, is_idle: Condvar::new() })
    }

    pub fn version(&self) -> [u32; 3] {
        self.table.0.version
    }

    pub fn priority(&self) -> i32 {
        self.table.0.priority
    }

    /// Lets the plugin check the driver and count its devices, unless it has.
    pub fn start(&self) -> Result<()> {
        let (call, _alone) = (self.enter()?, lock(&self.code));
        if self.devices.get().is_none() {
            let mut count = 0;
            // SAFETY: it has not started, and no other thread is starting it.
            checked(|why| unsafe { function!(call, start)(&mut count, why) })?;
            let context = |_| Context {
                raw: Mutex::default(),
                stream: Arc::new(Stream::lingering()),
                tickets: ProcessLocal::new(),
            };
            self.devices.get_or_init(|| (0..count.min(MOST_DEVICES)).map(context).collect());
        }
        ensure!(self.device_count() > 0, Runtime, "it finds no device on this machine");
        Ok(())
    }

    pub fn device_count(&self) -> usize {
        self.contexts().len()
    }

    /// The hardware's name, if the plugin gives one.
    pub fn describe_device(&self, index: usize) -> Result<String> {
        ensure!(index < self.device_count(), Index, "there is no device {index}");
        let call = self.enter()?;
        // SAFETY: the index is in range.
        Ok(with_text(|text| call.table().describe_device.map(|describe| unsafe { describe(index, text) })).1)
    }

    fn contexts(&self) -> &[Context] {
        self.devices.get().map_or(&[], Vec::as_slice)
    }

    pub(super) fn stream(&self, index: usize) -> Arc<Stream> {
        self.contexts()[index].stream.clone()
    }

    /// Says why the plugin cannot be used any more, if so.
    pub fn check(&self) -> Result<()> {
        self.enter().map(drop)
    }

    pub(super) fn enter(&self) -> Result<Call<'_>> {
        let mut state = self.state();
        match &state.standing {
            Standing::Usable => state.calls += 1,
            Standing::Lost(why) => return Err(why.clone()),
            Standing::Closed => return Err(error!(Runtime, "its plugin was closed because the process is exiting")),
        }
        Ok(Call(self))
    }

    /// In the child of a fork, it first asks the plugin whether it has survived.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        if std::mem::replace(&mut state.generation, generation()) != generation() {
            state.calls = 0;
            if matches!(state.standing, Standing::Usable) && self.devices.get().is_some() {
                let survival = match self.table.0.after_fork {
                    // SAFETY: it has started, and this is the child's first call.
                    Some(after_fork) => checked(|why| unsafe { after_fork(why) }),
                    None => Err(error!(Runtime, "start the process with multiprocessing's \"spawn\" instead")),
                };
                let lost = |why| Standing::Lost(error!(Runtime, "it cannot be used after a fork: {why}"));
                state.standing = survival.map_or_else(lost, |()| Standing::Usable);
            }
        }
        state
    }

    /// Whether all runs on a device up to this ticket have ended, after waiting at most so long.
    pub(super) fn has_reached(&self, index: usize, ticket: u64, nanoseconds: u64) -> bool {
        let tickets = self.contexts()[index].tickets.get();
        if ticket <= tickets.reached.load(Acquire) {
            return true;
        }
        match self.wait(index, ticket, nanoseconds) {
            Ok(false) => return false,
            Ok(true) => {}
            Err(error) => _ = lock(&tickets.failure).get_or_insert(error),
        }
        tickets.reached.fetch_max(ticket, Release);
        true
    }

    fn wait(&self, index: usize, ticket: u64, nanoseconds: u64) -> Result<bool> {
        // A plugin that is closed or lost has no work left, and each use of it says so.
        let Ok(call) = self.enter() else { return Ok(true) };
        let wait = call.table().wait.ok_or_else(|| error!(Runtime, "the plugin gave a ticket, but cannot wait"))?;
        let (device, mut is_done) = (call.device(index)?, false);
        // SAFETY: the ticket is this device's.
        checked(|why| unsafe { wait(device, ticket, nanoseconds, &mut is_done, why) }).map(|()| is_done)
    }

    pub(super) fn note_ticket(&self, index: usize, ticket: u64) {
        self.contexts()[index].tickets.get().latest.fetch_max(ticket, Relaxed);
    }

    /// Waits for all runs on a device so far.
    pub(super) fn drain(&self, index: usize) {
        let latest = self.contexts()[index].tickets.get().latest.load(Relaxed);
        while !self.has_reached(index, latest, NANOSECONDS_PER_WAIT) {}
    }

    /// The same, and gives a failure of the device once.
    pub(super) fn finish(&self, index: usize) -> Result<()> {
        self.drain(index);
        lock(&self.contexts()[index].tickets.get().failure).take().map_or(Ok(()), Err)
    }

    pub(super) fn empty_cache(&self, index: usize) {
        let open = *lock(&self.contexts()[index].raw);
        if let (Some(device), Some(empty_cache), Ok(_call)) = (open, self.table.0.empty_cache, self.enter()) {
            // SAFETY: the device is open.
            unsafe { empty_cache(device.0) }
        }
    }

    /// Waits for the devices and for running calls, refuses later ones, and releases programs, buffers and instances.
    pub(super) fn release_all(&self) {
        (0..self.device_count()).for_each(|index| self.drain(index));
        let mut state = self.state();
        if !matches!(state.standing, Standing::Usable) {
            return;
        }
        state.standing = Standing::Closed;
        let mut state = self.is_idle.wait_while(state, |state| state.calls > 0).unwrap_or_else(PoisonError::into_inner);
        std::mem::take(&mut state.objects).into_iter().for_each(|((kind, _), object)| self.release(kind, object));
    }

    /// After [`Self::release_all`].
    pub(super) fn unload(&self) {
        let Some(code) = lock(&self.code).take() else { return };
        if matches!(self.state().standing, Standing::Lost(_)) {
            return std::mem::forget(code);
        }
        let open = self.contexts().iter().filter_map(|context| lock(&context.raw).take());
        // SAFETY: nothing is left on the devices, and no call is running or can begin.
        unsafe {
            open.for_each(|device| function!(self, close_device)(device.0));
            self.devices.get().and(self.table.0.stop).inspect(|stop| stop());
        }
    }

    fn release(&self, kind: Kind, Shared((device, raw)): Shared<(*mut PeltonDevice, *mut c_void)>) {
        // SAFETY: the object has left the list, so this happens once.
        unsafe {
            match kind {
                Kind::Program => function!(self, release_program)(raw.cast()),
                Kind::Buffer => function!(self, release_buffer)(device, raw.cast()),
                Kind::Instance => function!(self, destroy_instance)(raw.cast()),
            }
        }
    }

    pub(super) fn table(&self) -> &PeltonPlugin {
        &self.table.0
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        self.release_all();
        self.unload();
        let loss = if let Standing::Lost(why) = &self.state().standing { Some(why.clone()) } else { None };
        loading::forget(self.address, loss);
    }
}

impl Call<'_> {
    pub fn table(&self) -> &PeltonPlugin {
        self.0.table()
    }

    /// Opens it if this is its first use.
    pub fn device(&self, index: usize) -> Result<*mut PeltonDevice> {
        let mut open = lock(&self.0.contexts()[index].raw);
        if let Some(device) = *open {
            return Ok(device.0);
        }
        let mut device = null_mut();
        // SAFETY: the index is in range, and the lock keeps it from being opened twice.
        checked(|why| unsafe { function!(self, open_device)(index, &mut device, why) })?;
        *open = Some(Shared(device));
        Ok(device)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.calls = state.calls.saturating_sub(1);
        if matches!(state.standing, Standing::Closed) {
            self.0.is_idle.notify_all();
        }
    }
}

impl<T> Owned<T> {
    /// `device` is needed only for a buffer.
    pub fn new(library: &Arc<Library>, _: &Call<'_>, kind: Kind, device: *mut PeltonDevice, raw: *mut T) -> Self {
        let mut state = lock(&library.state);
        state.made += 1;
        let key = (kind, state.made);
        state.objects.insert(key, Shared((device, raw.cast())));
        Self { library: library.clone(), raw: Shared(raw), key }
    }

    /// Valid for as long as the call lasts.
    pub fn raw(&self, _: &Call<'_>) -> *mut T {
        self.raw.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        let Ok(_call) = self.library.enter() else { return };
        let object = lock(&self.library.state).objects.remove(&self.key);
        object.into_iter().for_each(|object| self.library.release(self.key.0, object));
    }
}
