//! How much more memory the process can touch. Linux grants a larger request, and kills the process when it is used.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Asking takes a hundred microseconds, and touching this much a hundred times as long.
const BYTES_BETWEEN_CHECKS: usize = 32 << 20;

/// Whether so many fresh bytes can be used, with enough left for those that are granted until the next check.
pub(crate) fn admits(bytes: usize) -> bool {
    static UNCHECKED: AtomicUsize = AtomicUsize::new(0);
    let counted = bytes.min(BYTES_BETWEEN_CHECKS);
    if UNCHECKED.fetch_add(counted, Relaxed) + counted < BYTES_BETWEEN_CHECKS {
        return true;
    }
    let fits = available(Path::new("/")).is_none_or(|left| bytes.saturating_add(BYTES_BETWEEN_CHECKS) <= left);
    UNCHECKED.store(if fits { 0 } else { BYTES_BETWEEN_CHECKS }, Relaxed);
    fits
}

/// The least of what the machine and each enclosing cgroup have left. None where nothing can be read.
fn available(root: &Path) -> Option<usize> {
    let meminfo = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let of_machine = |name| field(&meminfo, name).map(|kilobytes| kilobytes.saturating_mul(1024));
    let machine = of_machine("MemAvailable:").map(|free| free.saturating_add(of_machine("SwapFree:").unwrap_or(0)));
    let slab = of_machine("SReclaimable:").unwrap_or(0);
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let left_in = |membership: &str| {
        let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
        let version = match controllers {
            "" => &V2,
            _ if controllers.split(',').any(|name| name == "memory") => &V1,
            _ => return None,
        };
        // A container sees its own group as the root, which is among the ancestors.
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| version.left_in(&root.join(version.mount).join(group), slab)).min()
    };
    memberships.lines().filter_map(left_in).chain(machine).min()
}

struct Version {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The fields of `memory.stat` for what the kernel frees on demand: cached files, directory entries and inodes.
    reclaimable: &'static [&'static str],
    /// The file that counts all of the kernel's memory, where `memory.stat` does not say how much is reclaimable.
    kernel_usage: Option<&'static str>,
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
    kernel_usage: Some("memory.kmem.usage_in_bytes"),
};

const V2: Version = Version {
    mount: "sys/fs/cgroup",
    // Past `memory.high` the kernel does not kill the process, but slows it almost to a halt.
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    kernel_usage: None,
};

impl Version {
    /// `machine_slab` is the reclaimable slab of the whole machine, which no group can have more of.
    fn left_in(&self, group: &Path, machine_slab: usize) -> Option<usize> {
        let number = |file: &str| read_to_string(group.join(file)).ok()?.trim().parse::<usize>().ok();
        // Version 1 writes no limit as one near 2^63.
        let limit = self.limits.iter().copied().filter_map(number).min().filter(|&it| it < isize::MAX as usize / 2)?;
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let slab = self.kernel_usage.and_then(number).map(|kernel| kernel.min(machine_slab));
        let reclaimable = self.reclaimable.iter().filter_map(|name| field(&statistics, name)).chain(slab).sum();
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(reclaimable)))
    }
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:  90 kB\nSwapFree: 10 kB\n");

    fn available_with(name: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = std::env::temp_dir().join(format!("pelton-headroom-{}-{name}", std::process::id()));
        for (path, text) in files {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text).unwrap();
        }
        let found = available(&root);
        let _ = std::fs::remove_dir_all(root);
        found
    }

    #[test]
    fn without_a_limit_it_is_the_machines_memory_and_swap() {
        assert_eq!(available_with("nothing", &[]), None);
        let files = [MACHINE, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(available_with("machine", &files), Some(102_400));
    }

    #[test]
    fn a_parent_group_limits_too_and_its_file_cache_is_free() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "9000\n"),
            ("sys/fs/cgroup/pod/app/memory.current", "1000\n"),
            ("sys/fs/cgroup/pod/memory.max", "8000\n"),
            ("sys/fs/cgroup/pod/memory.current", "7000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 4000\ninactive_file 2000\nactive_file 500\n"),
        ];
        assert_eq!(available_with("v2", &files), Some(3500));
    }

    #[test]
    fn a_container_of_version_1_sees_its_group_as_the_root() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 2000\n"),
        ];
        assert_eq!(available_with("v1", &files), Some(3000));
    }

    #[test]
    fn the_throttling_limit_counts_and_reclaimable_slab_is_free() {
        for (max, high, left) in [("max", "8000", 4000), ("9000", "8000", 4000), ("7500", "8000", 3500)] {
            let files = [
                MACHINE,
                ("proc/self/cgroup", "0::/\n"),
                ("sys/fs/cgroup/memory.max", max),
                ("sys/fs/cgroup/memory.high", high),
                ("sys/fs/cgroup/memory.current", "7000\n"),
                ("sys/fs/cgroup/memory.stat", "slab_reclaimable 3000\nslab_unreclaimable 500\nslab 3500\n"),
            ];
            assert_eq!(available_with("high", &files), Some(left));
        }
    }

    #[test]
    fn the_kernel_memory_of_version_1_is_free_up_to_the_machines_reclaimable_slab() {
        for (kernel, left) in [("500", 1500), ("5000", 3048)] {
            let files = [
                ("proc/meminfo", "MemAvailable: 90 kB\nSReclaimable: 2 kB\n"),
                ("proc/self/cgroup", "4:memory:/\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
                ("sys/fs/cgroup/memory/memory.usage_in_bytes", "7000\n"),
                ("sys/fs/cgroup/memory/memory.kmem.usage_in_bytes", kernel),
            ];
            assert_eq!(available_with("kmem", &files), Some(left));
        }
    }
}
