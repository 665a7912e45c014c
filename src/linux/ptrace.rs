//! Safe wrappers for the few `ptrace` requests that the tracer makes.
//!
//! A traced thread can be killed at any moment, so failing to steer one is no error: its end is reported next.

use libc::{c_int, c_void, pid_t};
use std::io;

pub(super) fn request(request: u32, pid: pid_t, data: usize) -> io::Result<()> {
    // SAFETY: callers pass only requests that take `data` as a plain number.
    let outcome = unsafe { libc::syscall(libc::SYS_ptrace, request, pid, 0usize, data) };
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(super) fn resume(pid: pid_t, signal: c_int) {
    let _ = request(libc::PTRACE_CONT, pid, signal as usize);
}

pub(super) fn event_message(pid: pid_t) -> u64 {
    let mut message = 0u64;
    // SAFETY: the kernel writes one unsigned long to `message`.
    unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_GETEVENTMSG, pid, 0usize, &raw mut message) };
    message
}

/// The kernel's `ptrace_syscall_info`, as it is at a seccomp stop.
#[repr(C)]
#[derive(Default)]
pub(super) struct Stop {
    header: [u64; 3],
    number: u64,
    pub arguments: [u64; 6],
    /// What the filter returned with its verdict.
    pub tag: u32,
}

pub(super) fn stop(pid: pid_t) -> io::Result<Stop> {
    let mut stop = Stop::default();
    // SAFETY: the kernel writes at most the given size to `stop`, for which any bytes are valid.
    let outcome = unsafe {
        libc::syscall(libc::SYS_ptrace, libc::PTRACE_GET_SYSCALL_INFO, pid, size_of::<Stop>(), &raw mut stop)
    };
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(stop) }
}

/// Makes the pending system call fail with `errno` instead of running.
#[cfg(target_arch = "x86_64")]
pub(super) fn refuse(pid: pid_t, errno: c_int) {
    set_register(pid, std::mem::offset_of!(libc::user_regs_struct, orig_rax), -1);
    set_register(pid, std::mem::offset_of!(libc::user_regs_struct, rax), -i64::from(errno));
}

#[cfg(target_arch = "x86_64")]
fn set_register(pid: pid_t, offset: usize, value: i64) {
    // SAFETY: this writes a register of the traced thread and none of our memory.
    unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_POKEUSER, pid, offset, value) };
}

#[cfg(target_arch = "aarch64")]
pub(super) fn refuse(pid: pid_t, errno: c_int) {
    const NT_ARM_SYSTEM_CALL: c_int = 0x404;
    let (mut number, mut x0) = (-1i32, -i64::from(errno));
    for (set, value, length) in
        [(NT_ARM_SYSTEM_CALL, (&raw mut number).cast(), 4), (libc::NT_PRSTATUS, (&raw mut x0).cast(), 8)]
    {
        let mut part = libc::iovec { iov_base: value, iov_len: length };
        // SAFETY: the kernel reads `length` bytes of a live local, and sets that much of the register set.
        unsafe { libc::syscall(libc::SYS_ptrace, libc::PTRACE_SETREGSET, pid, set, &raw mut part) };
    }
}

/// The number and arguments of the system call that a signal is about to make fail with `EINTR`.
#[cfg(target_arch = "x86_64")]
pub(super) fn interrupted_call(pid: pid_t) -> Option<(i64, [u64; 6])> {
    const ERESTARTSYS: i64 = 512;
    // SAFETY: all zeroes are valid registers, and the kernel writes one such set.
    let registers = unsafe {
        let mut registers: libc::user_regs_struct = std::mem::zeroed();
        libc::syscall(libc::SYS_ptrace, libc::PTRACE_GETREGS, pid, 0usize, &raw mut registers);
        registers
    };
    let libc::user_regs_struct { rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, .. } = registers;
    (rax as i64 == -ERESTARTSYS).then_some((orig_rax as i64, [rdi, rsi, rdx, r10, r8, r9]))
}

#[cfg(target_arch = "aarch64")]
pub(super) fn interrupted_call(_: pid_t) -> Option<(i64, [u64; 6])> {
    None
}

/// Has an interrupted call made again once the signal is handled.
#[cfg(target_arch = "x86_64")]
pub(super) fn restart_call(pid: pid_t) {
    const ERESTARTNOINTR: i64 = 513;
    set_register(pid, std::mem::offset_of!(libc::user_regs_struct, rax), -ERESTARTNOINTR);
}

#[cfg(target_arch = "aarch64")]
pub(super) fn restart_call(_: pid_t) {}

/// Reads up to `buffer.len()` bytes of the traced process's memory.
pub(super) fn read_memory(pid: pid_t, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut c_void, iov_len: buffer.len() };
    // SAFETY: `local` describes `buffer`; `remote` is never used as an address of ours.
    let count = unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// The next change in a child or tracee of this thread, or of just `pid`. `None` once there are no more.
pub(super) fn wait(pid: pid_t) -> Option<(pid_t, c_int)> {
    loop {
        let mut status = 0;
        let whose = if pid < 0 { libc::__WNOTHREAD } else { 0 };
        // SAFETY: the kernel writes one int to `status`.
        match unsafe { libc::waitpid(pid, &mut status, libc::__WALL | whose) } {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            -1 => return None,
            pid => return Some((pid, status)),
        }
    }
}

/// A negative `pid` names a process group.
pub(super) fn kill(pid: pid_t, signal: c_int) {
    // SAFETY: no memory is involved. Callers name only processes that they started and have not yet reaped.
    unsafe { libc::kill(pid, signal) };
}
