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
    let machine = read_to_string(root.join("proc/meminfo")).ok().and_then(|text| {
        Some((field(&text, "MemAvailable:")? + field(&text, "SwapFree:").unwrap_or(0)).saturating_mul(1024))
    });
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
        groups.filter_map(|group| version.left_in(&root.join(version.mount).join(group))).min()
    };
    memberships.lines().filter_map(left_in).chain(machine).min()
}

struct Version {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The fields of `memory.stat` for the file cache, which gives way.
    cache: [&'static str; 2],
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

impl Version {
    fn left_in(&self, group: &Path) -> Option<usize> {
        let number = |file: &str| read_to_string(group.join(file)).ok()?.trim().parse::<usize>().ok();
        // Version 1 writes no limit as one near 2^63.
        let limit = number(self.limit).filter(|&limit| limit < isize::MAX as usize / 2)?;
        let statistics = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache = self.cache.iter().filter_map(|name| field(&statistics, name)).sum();
        Some(limit.saturating_sub(number(self.usage)?.saturating_sub(cache)))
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
}
