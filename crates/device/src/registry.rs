//! The devices that this process knows, each with its name and its stream.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use pelton_ir::{Result, error};
use pelton_runtime::fork::ProcessLocal;
use pelton_runtime::sync::lock;

use crate::{Device, Stream};

static DEVICES: Mutex<Vec<Weak<Entry>>> = Mutex::new(Vec::new());

/// A device of one provider. Handles are equal if they have one name and their buffers can be mixed.
#[derive(Clone)]
pub struct DeviceHandle(Reference);

#[derive(Clone)]
enum Reference {
    /// The host's, so that each array can name its device without counting references.
    Permanent(&'static Arc<Entry>),
    Counted(Arc<Entry>),
}

struct Entry {
    name: String,
    is_host: bool,
    is_anywhere: bool,
    operations: ProcessLocal<Mutex<Operations>>,
    device: Arc<dyn Device>,
    stream: Arc<Stream>,
}

/// Two generations: when the young one is full, the old one goes.
#[derive(Default)]
struct Operations {
    young: HashMap<Vec<u8>, Arc<dyn std::any::Any + Send + Sync>>,
    old: HashMap<Vec<u8>, Arc<dyn std::any::Any + Send + Sync>>,
}

const OPERATIONS_PER_GENERATION: usize = 2048;

/// Gives the devices that are in use.
pub fn devices() -> Vec<DeviceHandle> {
    lock(&DEVICES).iter().filter_map(Weak::upgrade).map(|entry| DeviceHandle(Reference::Counted(entry))).collect()
}

impl DeviceHandle {
    /// Makes the device known under a name such as `gpu:0`, for as long as a handle to it lasts.
    pub fn new(name: String, device: Arc<dyn Device>) -> Self {
        let (is_host, stream) = (device.is_host(), device.stream());
        stream.name(&name);
        let entry =
            Arc::new(Entry { name, is_host, is_anywhere: false, operations: ProcessLocal::new(), device, stream });
        let mut known = lock(&DEVICES);
        known.retain(|entry| entry.strong_count() > 0);
        known.push(Arc::downgrade(&entry));
        Self(if is_host { Reference::Permanent(Box::leak(Box::new(entry))) } else { Reference::Counted(entry) })
    }

    /// The handle of a device that a program holds.
    pub fn of(device: &dyn Device) -> Result<Self> {
        let found = devices().into_iter().find(|handle| std::ptr::addr_eq(&**handle, device));
        found.ok_or_else(|| error!(Runtime, "a device of this program is no longer in use"))
    }

    #[inline]
    fn entry(&self) -> &Arc<Entry> {
        match &self.0 {
            Reference::Permanent(entry) => entry,
            Reference::Counted(entry) => entry,
        }
    }

    pub fn name(&self) -> &str {
        &self.entry().name
    }

    #[inline]
    pub fn is_host(&self) -> bool {
        self.entry().is_host
    }

    /// A twin of this host device, for values that nobody has given a device: numbers, another library's arrays, and
    /// what follows from those alone. They go wherever the other operands of an operation are.
    #[must_use]
    pub fn as_anywhere(&self) -> Self {
        let Entry { name, device, stream, .. } = &**self.entry();
        let (name, device, stream) = (name.clone(), device.clone(), stream.clone());
        let twin = Entry { name, is_host: true, is_anywhere: true, operations: ProcessLocal::new(), device, stream };
        Self(Reference::Permanent(Box::leak(Box::new(Arc::new(twin)))))
    }

    #[inline]
    pub fn is_anywhere(&self) -> bool {
        self.entry().is_anywhere
    }

    /// Whether both are also of one provider, and so have the same options.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self.entry(), other.entry())
    }

    pub fn stream(&self) -> &Stream {
        &self.entry().stream
    }

    /// Waits until the work given so far is done, and gives the first failure that nobody has seen.
    pub fn sync(&self) -> Result<()> {
        if !self.is_host() {
            let device = self.device();
            self.stream().run(move || device.finish())?;
        }
        self.stream().sync()
    }

    /// What a program holds in place of the handle, which may hold that program.
    pub fn device(&self) -> Arc<dyn Device> {
        self.entry().device.clone()
    }

    /// What was made for an operation with this key on this device, unless that was long ago.
    pub fn cached<T: Send + Sync + 'static>(&self, key: Vec<u8>, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let operations = self.entry().operations.get();
        if let Some(known) = lock(operations).young.get(&key).and_then(|known| known.clone().downcast().ok()) {
            return Ok(known);
        }
        let old = lock(operations).old.remove(&key).and_then(|known| known.downcast().ok());
        let made = old.map_or_else(|| make().map(Arc::new), Ok)?;
        let mut operations = lock(operations);
        if operations.young.len() == OPERATIONS_PER_GENERATION {
            operations.old = std::mem::take(&mut operations.young);
        }
        operations.young.insert(key, made.clone());
        Ok(made)
    }
}

impl Deref for DeviceHandle {
    type Target = dyn Device;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &*self.entry().device
    }
}

impl PartialEq for DeviceHandle {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.is(other) || (std::ptr::eq(self.stream(), other.stream()) && self.name() == other.name())
    }
}

impl Eq for DeviceHandle {}

impl Hash for DeviceHandle {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

impl fmt::Display for DeviceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
