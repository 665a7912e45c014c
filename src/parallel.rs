//! Short parallel work (stat, hash, copy) on rayon's global pool.
//!
//! A rayon thread that waits runs other jobs of its pool meanwhile. A node's thread must never do that, or a
//! short node could end up beneath one that takes hours, so it waits for a plain thread instead.

use rayon::prelude::*;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::mpsc::{Sender, channel};

thread_local!(static RUNS_NODES: Cell<bool> = const { Cell::new(false) });

/// With fewer cheap items than this, waking other threads costs more than it saves.
pub const MANY: usize = 64;

/// A pool whose threads run whole nodes.
pub fn node_pool(threads: usize) -> anyhow::Result<rayon::ThreadPool> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(8 << 20);
    Ok(builder.start_handler(|_| RUNS_NODES.set(true)).build()?)
}

/// Maps `items` in order, in parallel if there are at least `enough` of them.
pub fn map<T: Sync, R: Send, C: FromIterator<R>>(
    items: &[T],
    enough: usize,
    work: impl Fn(&T) -> R + Sync + Send,
) -> C {
    if items.len() < enough {
        return items.iter().map(work).collect();
    }
    // Only into a plain list does rayon collect without a second copy.
    let all = || items.par_iter().map(work).collect::<Vec<R>>();
    if RUNS_NODES.get() { both(all, || ()).0 } else { all() }.into_iter().collect()
}

/// Runs `work` on the pool while `prepare` reads ahead. A small job would not gain by it, so there only `work` runs.
pub fn with_head_start<R: Send>(items: usize, prepare: impl FnOnce() + Send, work: impl FnOnce() -> R + Send) -> R {
    if items < MANY { work() } else { rayon::join(work, prepare).0 }
}

/// What a thread that outlives its work is handed.
pub type Errand = Box<dyn FnOnce(()) + Send>;

/// Starts a thread that runs `first`, and then each errand that it is sent.
pub fn errand_thread(first: impl FnOnce() + Send + 'static) -> Sender<Errand> {
    let (sender, errands) = channel::<Errand>();
    std::thread::spawn(|| {
        first();
        errands.into_iter().for_each(|errand| errand(()))
    });
    sender
}

/// Runs `beside` on a plain thread and `here` on this one. Threads are kept, since every command needs one.
pub fn both<A: Send, B>(beside: impl FnOnce() -> A + Send, here: impl FnOnce() -> B) -> (A, B) {
    static IDLE: Mutex<Vec<Sender<Errand>>> = Mutex::new(Vec::new());
    let idle = IDLE.lock().unwrap().pop();
    let thread = idle.unwrap_or_else(|| errand_thread(|| ()));
    let mut theirs = None;
    let ours = scope_lock::lock_scope(|scope| {
        let errand = scope.fn_once(Box::new(|()| theirs = Some(catch_unwind(AssertUnwindSafe(beside)))));
        thread.send(Box::new(errand)).expect("the thread stays");
        here()
    });
    IDLE.lock().unwrap().push(thread);
    (theirs.expect("the scope waits for it").unwrap_or_else(|panic| resume_unwind(panic)), ours)
}
