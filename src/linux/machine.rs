//! Facts about the machine, from `/proc` and the process's cgroup.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(super) fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The number after `name` at the start of a line.
pub(super) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix([' ', ':'])?.split_whitespace().next()?.parse().ok())
}

/// What `-march=native` goes by: the first processor's make and instruction sets.
pub fn cpu_features() -> String {
    const TELLING: [&str; 7] = ["vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part"];
    let info = read("/proc/cpuinfo");
    let first = info.lines().take_while(|line| !line.is_empty());
    first
        .filter(|line| line.split_once(':').is_some_and(|(name, _)| TELLING.contains(&name.trim())))
        .collect::<Vec<_>>()
        .join("\n")
}

/// This process's memory cgroup and those above it, innermost first.
fn memory_groups() -> Vec<PathBuf> {
    let groups = read("/proc/self/cgroup");
    let under = |root: &'static str, path: &str| {
        let innermost = Path::new(root).join(path.trim_start_matches('/'));
        innermost.ancestors().take_while(|group| group.starts_with(root)).map(Path::to_owned).collect()
    };
    let first_version =
        groups.lines().find_map(|line| Some(under("/sys/fs/cgroup/memory", line.split_once(":memory:")?.1)));
    first_version
        .or_else(|| groups.lines().find_map(|line| Some(under("/sys/fs/cgroup", line.strip_prefix("0::")?))))
        .unwrap_or_default()
}

/// Bytes that programs can still take: the least of what the machine and each cgroup limit leave.
pub fn available_memory() -> u64 {
    let left_in = |group: &PathBuf| {
        let limit: u64 = ["memory.max", "memory.limit_in_bytes"]
            .iter()
            .find_map(|name| read(group.join(name)).trim().parse().ok())?;
        // The page cache gives way, so only anonymous memory counts as used.
        let stat = read(group.join("memory.stat"));
        Some(limit.saturating_sub(field(&stat, "anon").or_else(|| field(&stat, "total_rss"))?))
    };
    let machine = field(&read("/proc/meminfo"), "MemAvailable").map(|kibibytes| kibibytes << 10);
    memory_groups().iter().filter_map(left_in).chain(machine).min().unwrap_or(u64::MAX)
}

/// How many processes the kernel had killed for lack of memory at most `age` ago. Asking is slow.
pub fn out_of_memory_kills(age: Duration) -> u64 {
    static LAST: Mutex<Option<(Instant, u64)>> = Mutex::new(None);
    let mut last = LAST.lock().unwrap();
    last.take_if(|(asked, _)| asked.elapsed() >= age);
    last.get_or_insert_with(|| (Instant::now(), field(&read("/proc/vmstat"), "oom_kill").unwrap_or(0))).1
}
