//! A plugin with one set of options, as a provider.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;

use pelton_abi::{PeltonInstance, PeltonOptions};
use pelton_device::DeviceHandle;
use pelton_ir::Result;

use super::Library;
use super::arena::Arena;
use super::device::PluginDevice;
use super::library::{Kind, Owned, function};
use super::status::{checked, with_text};

pub type Options = BTreeMap<String, String>;

pub struct Instance {
    name: String,
    pub(super) owned: Arc<Owned<PeltonInstance>>,
}

impl Instance {
    pub fn new(library: &Arc<Library>, name: &str, options: &Options) -> Result<Self> {
        library.start()?;
        let (call, mut raw) = (library.enter()?, null_mut());
        with_options(options, |options| {
            // SAFETY: the plugin has started.
            checked(|why| unsafe { function!(call, create_instance)(options, &mut raw, why) })
        })?;
        Ok(Self { name: name.into(), owned: Arc::new(Owned::new(library, &call, Kind::Instance, null_mut(), raw)) })
    }

    /// Makes a handle for each of its devices, which are named `name:0`, `name:1` and so on.
    pub fn register_devices(&self) -> Vec<DeviceHandle> {
        let device = |index| {
            let name = format!("{}:{index}", self.name);
            let device = PluginDevice { name: name.as_str().into(), instance: self.owned.clone(), index };
            DeviceHandle::new(name, Arc::new(device))
        };
        (0..self.owned.library.device_count()).map(device).collect()
    }
}

impl Library {
    /// The plugin's own key for sharing an instance, if it makes keys. An empty one shares with none.
    pub fn sharing_key(&self, options: &Options) -> Result<Option<String>> {
        self.start()?;
        let call = self.enter()?;
        let Some(sharing_key) = call.table().sharing_key else { return Ok(None) };
        with_options(options, |options| {
            // SAFETY: the plugin has started.
            let (outcome, key) = with_text(|key| checked(|why| unsafe { sharing_key(options, key, why) }));
            outcome.map(|()| Some(key))
        })
    }
}

fn with_options<R>(options: &Options, call: impl FnOnce(&PeltonOptions) -> Result<R>) -> Result<R> {
    let mut arena = Arena::default();
    let texts = options.iter().map(|(name, value)| Ok((arena.text(name)?, arena.text(value)?)));
    let (names, values): (Vec<_>, Vec<_>) = texts.collect::<Result<_>>()?;
    let (names, values) = (arena.array(names), arena.array(values));
    call(&PeltonOptions { size: size_of::<PeltonOptions>(), count: options.len(), names, values })
}
