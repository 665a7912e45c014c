//! The table of what is never recorded. `docs/keys.md` repeats it for users.

use crate::model::Bytes;
use memchr::memmem::Finder;
use std::sync::LazyLock;

/// The kernel's views and running services. Paths in them are not even resolved.
const VOLATILE: &[&str] = &["/proc", "/sys", "/dev", "/run", "/var/run"];

/// Who and where the machine is, and whom it trusts. These differ between machines and do not shape a build.
const IDENTITY: &[&str] = &[
    "/etc/passwd",
    "/etc/group",
    "/etc/shadow",
    "/etc/nsswitch.conf",
    "/etc/hostname",
    "/etc/machine-id",
    "/etc/hosts",
    "/etc/host.conf",
    "/etc/resolv.conf",
    "/etc/gai.conf",
    "/etc/localtime",
    "/etc/timezone",
    "/etc/mtab",
    "/etc/ld.so.cache",
    "/etc/ld.so.cache~",
    "/etc/ssl",
    "/etc/pki",
    "/etc/ca-certificates",
    "/etc/pip.conf",
    "/etc/xdg/pip",
    "/usr/lib/ssl",
    "/usr/share/ca-certificates",
    "/var/cache/ldconfig",
    "/var/lib/sss",
    "/var/db/nscd",
];

/// Every JVM announces itself under these names.
const PREFIXES: &[&str] = &["/tmp/hsperfdata_", "/tmp/.java_pid", "/tmp/.attach_pid"];

/// Folders that nearly every package adds to. The files that a program then picks from them are recorded.
const CROWDED: &[&str] = &["/", "/tmp", "/var/tmp", "/etc", "/opt", "/usr", "/usr/local"];
const LIBRARY_ROOTS: &[&str] = &["lib", "lib32", "lib64", "libx32", "share"];

static BYTECODE: LazyLock<Finder> = LazyLock::new(|| Finder::new("/__pycache__"));

fn is_within(roots: &[&str], path: &[u8]) -> bool {
    // Comparing one byte first spares nearly every call of `memcmp`.
    roots.iter().any(|root| path.get(root.len()).is_none_or(|&next| next == b'/') && path.starts_with(root.as_bytes()))
}

pub(super) fn is_volatile(path: &[u8]) -> bool {
    is_within(VOLATILE, path)
}

pub(super) fn is_left_out(path: &[u8]) -> bool {
    // Python looks at the source before it takes the bytecode beside it.
    BYTECODE.find(path).is_some()
        || is_within(IDENTITY, path)
        || PREFIXES.iter().any(|prefix| path.starts_with(prefix.as_bytes()))
}

pub(super) fn is_crowded(folder: &[u8]) -> bool {
    let (above, name) = Bytes::split(folder);
    // `/usr/lib/x86_64-linux-gnu` counts as `/usr/lib`.
    let (prefix, root) =
        if memchr::memmem::find(name, b"-linux-").is_some() { Bytes::split(above) } else { (above, name) };
    CROWDED.iter().any(|crowded| crowded.as_bytes() == folder)
        || (matches!(prefix, b"" | b"/usr" | b"/usr/local") && LIBRARY_ROOTS.iter().any(|name| name.as_bytes() == root))
}
