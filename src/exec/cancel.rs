//! Ctrl-C and its relatives. They only set a flag, which everything that waits looks at.

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub const EXIT_STATUS: u8 = 130;

#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// From now on the first signal asks for an orderly stop, and a second Ctrl-C exits at once.
pub fn install() -> std::io::Result<()> {
    signal_hook::flag::register_conditional_shutdown(SIGINT, EXIT_STATUS.into(), REQUESTED.clone())?;
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, REQUESTED.clone())?;
    }
    // With a handler, a write past `ulimit -f` is an error that can be reported, and not the end of the process.
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}

pub fn is_requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}

pub fn check() -> Result<(), Interrupted> {
    if is_requested() { Err(Interrupted) } else { Ok(()) }
}
