//! The table of system calls that name a file or an address. The seccomp filter and the decoder both follow it.

use super::Intent::{self, Alter, Arrive, Create, Enter, List, Look, Move, Remove, Replace, Run, Share, Test};
use libc::*;

/// The index of a system call's argument.
pub(super) type Argument = usize;

#[derive(Clone, Copy)]
pub(super) enum Follow {
    Always,
    Never,
    /// Unless this argument has `AT_SYMLINK_NOFOLLOW`.
    Unless(Argument),
    /// If this argument has `AT_SYMLINK_FOLLOW`.
    If(Argument),
}

/// A path, a descriptor, or a path that starts at a descriptor.
#[derive(Clone, Copy)]
pub(super) struct Name {
    pub start: Option<Argument>,
    pub path: Option<Argument>,
}

#[derive(Clone, Copy)]
pub(super) enum Call {
    One(Name, Intent, Follow),
    /// A rename or a hard link: the source, then the target.
    Two((Name, Intent, Follow), (Name, Intent)),
    /// `renameat2`, whose flags say what becomes of the target.
    Rename,
    /// The C library's `fstat` comes this way too, with `AT_EMPTY_PATH` in this argument. The filter passes that.
    Stat(Argument),
    /// `utimensat`. The filter passes it with a null path, which is `futimens`.
    SetTimes,
    /// The open flags are in this argument.
    Open(Name, Argument),
    /// `openat2`, whose flags are in a structure.
    OpenHow,
    /// An address in this argument, and its length in the next. The filter passes a null one.
    Connect(Argument),
    Bind,
    /// `sendmsg` and `sendmmsg`, whose address is in a structure.
    Send,
    Mount,
    /// `clone`. The filter stops only one with `CLONE_UNTRACED`, by which a leak checker starts a tracer of its own.
    CloneTracer,
    /// `ptrace`. The filter stops only the requests that begin to trace.
    Trace,
    /// After it, paths may not mean what they do outside.
    Blinding(&'static str),
    /// It reaches files without further system calls. The filter answers `ENOSYS`, and programs fall back.
    Unavailable,
}

impl Call {
    /// Whether it goes by notification where it can: those that are frequent and safe to start again, and `ptrace`,
    /// whose caller we may not be tracing.
    pub(super) fn is_notified(self) -> bool {
        matches!(self, One(..) | Two(..) | Rename | Stat(_) | SetTimes | Open(..) | Trace)
    }
}

const fn path(path: Argument) -> Name {
    Name { start: None, path: Some(path) }
}

const fn at(start: Argument) -> Name {
    Name { start: Some(start), path: Some(start + 1) }
}

const DESCRIPTOR: Name = Name { start: Some(0), path: None };
pub(super) const FIRST_AT: Name = at(0);
pub(super) const SECOND_AT: Name = at(2);

use Call::{
    Bind, Blinding, CloneTracer, Connect, Mount, One, Open, OpenHow, Rename, Send, SetTimes, Stat, Trace, Two,
    Unavailable,
};
use Follow::{Always, If, Never, Unless};

/// `fchmod`, `fchown` and `futimens` are not here. The file was seen when it was opened, its content stays as it is,
/// and `tar` and `cp -p` would stop four times for each file.
///
/// Every architecture has these. The newest have one number everywhere.
const COMMON: &[(c_long, Call)] = &[
    (SYS_openat, Open(at(0), 2)),
    (SYS_newfstatat, Stat(3)),
    (SYS_statx, Stat(2)),
    (SYS_readlinkat, One(at(0), Test, Never)),
    (SYS_faccessat, One(at(0), Test, Always)),
    (SYS_faccessat2, One(at(0), Test, Unless(3))),
    (SYS_getdents64, One(DESCRIPTOR, List, Always)),
    (SYS_execve, One(path(0), Run, Always)),
    (SYS_execveat, One(at(0), Run, Unless(4))),
    (SYS_openat2, OpenHow),
    (SYS_chdir, One(path(0), Enter, Always)),
    (SYS_statfs, One(path(0), Test, Always)),
    (SYS_getxattr, One(path(0), Test, Always)),
    (SYS_lgetxattr, One(path(0), Test, Never)),
    (SYS_listxattr, One(path(0), Test, Always)),
    (SYS_llistxattr, One(path(0), Test, Never)),
    (SYS_inotify_add_watch, One(path(1), Test, Always)),
    (SYS_name_to_handle_at, One(at(0), Test, If(4))),
    (SYS_mkdirat, One(at(0), Create, Never)),
    (SYS_mknodat, One(at(0), Create, Never)),
    (SYS_symlinkat, One(at(1), Create, Never)),
    (SYS_unlinkat, One(at(0), Remove, Never)),
    (SYS_linkat, Two((at(0), Share, If(4)), (at(2), Arrive))),
    (SYS_renameat2, Rename),
    (SYS_truncate, One(path(0), Alter, Always)),
    (SYS_fchmodat, One(at(0), Alter, Always)),
    (SYS_fchownat, One(at(0), Alter, Unless(4))),
    (SYS_utimensat, SetTimes),
    (SYS_setxattr, One(path(0), Alter, Always)),
    (SYS_lsetxattr, One(path(0), Alter, Never)),
    (SYS_fsetxattr, One(DESCRIPTOR, Alter, Always)),
    (SYS_removexattr, One(path(0), Alter, Always)),
    (SYS_lremovexattr, One(path(0), Alter, Never)),
    (SYS_fremovexattr, One(DESCRIPTOR, Alter, Always)),
    (452, One(at(0), Alter, Unless(3))), // fchmodat2
    (463, One(at(0), Alter, Unless(2))), // setxattrat
    (464, One(at(0), Test, Unless(2))),  // getxattrat
    (465, One(at(0), Test, Unless(2))),  // listxattrat
    (466, One(at(0), Alter, Unless(2))), // removexattrat
    (468, One(at(0), Test, Unless(4))),  // file_getattr
    (469, One(at(0), Alter, Unless(4))), // file_setattr
    (SYS_connect, Connect(1)),
    (SYS_sendto, Connect(4)),
    (SYS_sendmsg, Send),
    (SYS_sendmmsg, Send),
    (SYS_bind, Bind),
    (SYS_mount, Mount),
    (SYS_move_mount, Blinding("move_mount")),
    (SYS_chroot, Blinding("chroot")),
    (SYS_pivot_root, Blinding("pivot_root")),
    (SYS_setns, Blinding("setns")),
    (SYS_open_by_handle_at, Blinding("open_by_handle_at")),
    (SYS_clone, CloneTracer),
    (SYS_ptrace, Trace),
    (SYS_io_uring_setup, Unavailable),
];

/// x86-64 also has the calls from before the `*at` family.
#[cfg(target_arch = "x86_64")]
const OWN: &[(c_long, Call)] = &[
    (SYS_readlink, One(path(0), Test, Never)),
    (SYS_access, One(path(0), Test, Always)),
    (SYS_stat, One(path(0), Look, Always)),
    (SYS_lstat, One(path(0), Look, Never)),
    (SYS_open, Open(path(0), 1)),
    (SYS_creat, One(path(0), Intent::Overwrite, Always)),
    (SYS_getdents, One(DESCRIPTOR, List, Always)),
    (SYS_mkdir, One(path(0), Create, Never)),
    (SYS_mknod, One(path(0), Create, Never)),
    (SYS_symlink, One(path(1), Create, Never)),
    (SYS_unlink, One(path(0), Remove, Never)),
    (SYS_rmdir, One(path(0), Remove, Never)),
    (SYS_link, Two((path(0), Share, Never), (path(1), Arrive))),
    (SYS_rename, Two((path(0), Move, Never), (path(1), Replace))),
    (SYS_renameat, Two((at(0), Move, Never), (at(2), Replace))),
    (SYS_chmod, One(path(0), Alter, Always)),
    (SYS_chown, One(path(0), Alter, Always)),
    (SYS_lchown, One(path(0), Alter, Never)),
    (SYS_utime, One(path(0), Alter, Always)),
    (SYS_utimes, One(path(0), Alter, Always)),
    (SYS_futimesat, One(at(0), Alter, Always)),
];

#[cfg(target_arch = "aarch64")]
const OWN: &[(c_long, Call)] = &[(38, Two((at(0), Move, Never), (at(2), Replace)))]; // renameat

/// The kernel's `AUDIT_ARCH_*` value for the calls in this table.
#[cfg(target_arch = "x86_64")]
pub(super) const ARCHITECTURE: u32 = 0xC000_003E;
#[cfg(target_arch = "aarch64")]
pub(super) const ARCHITECTURE: u32 = 0xC000_00B7;

/// Numbers from here on belong to the x32 interface.
pub(super) const FOREIGN_NUMBERS: u32 = 0x4000_0000;

pub(super) fn table() -> impl Iterator<Item = &'static (c_long, Call)> {
    COMMON.iter().chain(OWN)
}
