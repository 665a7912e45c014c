//! The tables of what is never recorded. `docs/keys.md` repeats them for users.

use crate::model::Bytes;
use memchr::memmem::Finder;
use std::sync::LazyLock;

/// The kernel's views. Only their links to ordinary files are followed.
const VOLATILE: &[&str] = &["/proc", "/sys", "/dev"];
const SHARED_MEMORY: &[&str] = &["/dev/shm"];

/// Who and where the machine is. These differ between machines and do not shape a build.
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
    "/run/systemd",
    "/run/mount",
    "/run/utmp",
    "/var/lib/sss",
    "/var/db/nscd",
    // What the loader looks up in it is recorded instead.
    "/etc/ld.so.cache",
    "/etc/ld.so.cache~",
    "/var/cache/ldconfig",
];

/// Whom the machine trusts and where it fetches. They are left out only for a node that may use the network.
const TRUST: &[&str] = &[
    "/etc/ssl",
    "/etc/pki",
    "/etc/ca-certificates",
    "/etc/pip.conf",
    "/etc/xdg/pip",
    "/usr/lib/ssl",
    "/usr/share/ca-certificates",
];

/// Every JVM announces itself under these names.
const PREFIXES: &[&str] = &["/tmp/hsperfdata_", "/tmp/.java_pid", "/tmp/.attach_pid"];

/// Anyone may leave files here, and nobody may count on them.
const TEMPORARY: &[&str] = &["/tmp", "/var/tmp", "/dev/shm", "/run/lock", "/run/user", "/var/cache"];
static CALLERS_TEMPORARY: LazyLock<Option<Bytes>> =
    LazyLock::new(|| Some(std::env::temp_dir().canonicalize().ok()?.as_path().into()));

/// Folders that nearly every package adds to.
const CROWDED: &[&str] = &["", "/etc", "/opt", "/usr", "/usr/local"];
const LIBRARY_ROOTS: &[&str] = &["include", "lib", "lib32", "lib64", "libx32", "share"];

static BYTECODE: LazyLock<Finder> = LazyLock::new(|| Finder::new("/__pycache__"));

fn is_within(roots: &[&str], path: &[u8]) -> bool {
    // Comparing one byte first spares nearly every call of `memcmp`.
    roots.iter().any(|root| path.get(root.len()).is_none_or(|&next| next == b'/') && path.starts_with(root.as_bytes()))
}

pub(super) fn is_volatile(path: &[u8]) -> bool {
    is_within(VOLATILE, path) && !is_within(SHARED_MEMORY, path)
}

pub(super) fn is_bytecode(path: &[u8]) -> bool {
    BYTECODE.find(path).is_some()
}

pub(super) fn is_left_out(path: &[u8], has_network: bool) -> bool {
    is_bytecode(path)
        || is_within(IDENTITY, path)
        || (has_network && is_within(TRUST, path))
        || PREFIXES.iter().any(|prefix| path.starts_with(prefix.as_bytes()))
}

/// What is left of `path` inside a temporary folder.
pub(super) fn in_temporary(path: &[u8]) -> Option<&[u8]> {
    let mut folders = TEMPORARY.iter().map(|folder| folder.as_bytes()).chain(CALLERS_TEMPORARY.as_deref());
    folders.find_map(|folder| Bytes::inside(folder, path))
}

pub(super) fn is_crowded(folder: &[u8]) -> bool {
    // `/usr/lib/x86_64-linux-gnu/cmake` counts as `/usr/lib`.
    let above = folder.strip_suffix(b"/cmake").unwrap_or(folder);
    let (prefix, root) = match Bytes::split(above) {
        (above, name) if memchr::memmem::find(name, b"-linux-").is_some() => Bytes::split(above),
        split => split,
    };
    CROWDED.iter().any(|crowded| crowded.as_bytes() == folder)
        || (matches!(prefix, b"" | b"/usr" | b"/usr/local") && LIBRARY_ROOTS.iter().any(|name| name.as_bytes() == root))
}
