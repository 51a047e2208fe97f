//! The options of an instance.

use pelton_gpu_generator::wgsl::Limits;
use pelton_ir::{Result, bail};

use crate::adapters::ALIGNMENT;

/// They can only lower a device's limits.
pub struct Options {
    max_binding_bytes: usize,
    max_workgroups: usize,
}

impl Options {
    pub fn parse(given: impl Iterator<Item = (String, String)>) -> Result<Self> {
        let mut options = Self { max_binding_bytes: usize::MAX, max_workgroups: usize::MAX };
        for (name, value) in given {
            let at_least = |least: usize| match value.parse() {
                Ok(number) if number >= least => Ok(number),
                _ => bail!(Value, "the option {name} must be an integer of at least {least}, not '{value}'"),
            };
            match &*name {
                // Pelton itself picks the device.
                "device_id" => _ = at_least(0)?,
                "max_binding_bytes" => options.max_binding_bytes = at_least(ALIGNMENT)?,
                "max_workgroups" => options.max_workgroups = at_least(1)?,
                _ => bail!(Value, "unknown option '{name}'; there are device_id, max_binding_bytes and max_workgroups"),
            }
        }
        Ok(options)
    }

    pub fn lower(&self, limits: Limits) -> Limits {
        Limits {
            binding_bytes: limits.binding_bytes.min(self.max_binding_bytes),
            workgroups: limits.workgroups.min(self.max_workgroups),
            ..limits
        }
    }
}
