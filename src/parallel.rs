//! Short parallel work (stat, hash, copy) on rayon's global pool.
//!
//! A rayon thread that waits runs other jobs of its pool meanwhile. A node's thread must never do that, or a
//! short node could end up beneath one that takes hours, so it waits for a plain thread instead.

use rayon::prelude::*;
use std::cell::Cell;

thread_local!(static RUNS_NODES: Cell<bool> = const { Cell::new(false) });

/// With fewer cheap items than this, waking other threads costs more than it saves.
pub const MANY: usize = 64;

/// A pool whose threads run whole nodes.
pub fn node_pool(threads: usize) -> anyhow::Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
    Ok(builder.start_handler(|_| RUNS_NODES.set(true)).build()?)
}

/// Maps `items` in order, in parallel if there are at least `enough` of them.
pub fn map<T: Sync, R: Send, C: FromIterator<R> + FromParallelIterator<R> + Send>(
    items: &[T],
    enough: usize,
    work: impl Fn(&T) -> R + Sync + Send,
) -> C {
    if items.len() < enough {
        items.iter().map(work).collect()
    } else if RUNS_NODES.get() {
        let outcome = std::thread::scope(|scope| scope.spawn(|| items.par_iter().map(work).collect()).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    } else {
        items.par_iter().map(work).collect()
    }
}
