//! The devices that this process knows, each with its name and its stream.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use pelton_runtime::sync::lock;

use crate::{Device, Provider, Stream};

static DEVICES: Mutex<Vec<DeviceHandle>> = Mutex::new(Vec::new());

/// A device stays for the life of the process, so that each array can name its own without counting references.
#[derive(Clone)]
pub struct DeviceHandle(&'static Entry);

struct Entry {
    name: String,
    device: Arc<dyn Device>,
    stream: Stream,
}

/// Makes a provider's devices known as `name:0`, `name:1` and so on, and returns them.
pub fn register(provider: &dyn Provider) -> Vec<DeviceHandle> {
    let entry = |(index, device)| {
        let name = format!("{}:{index}", provider.name());
        DeviceHandle(Box::leak(Box::new(Entry { name, device, stream: Stream::default() })))
    };
    let added: Vec<_> = provider.devices().into_iter().enumerate().map(entry).collect();
    lock(&DEVICES).extend(added.iter().cloned());
    added
}

pub fn devices() -> Vec<DeviceHandle> {
    lock(&DEVICES).clone()
}

impl DeviceHandle {
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }
}

impl Deref for DeviceHandle {
    type Target = dyn Device;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &*self.0.device
    }
}

impl PartialEq for DeviceHandle {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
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
