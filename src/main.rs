#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Rust allocates before `main`, so the allocator's options are set from here, just after its own start.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = tune_allocator;

extern "C" fn tune_allocator() {
    // Each thread's few bytes would take huge pages of their own, and a virtual machine that has handed idle memory
    // back needs milliseconds for each.
    mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 0);
    // In KiB. The lists of a large tree are given back at once, or the peak would hold those of earlier steps too.
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, 4 << 10);
}

fn main() {
    let status = kilnwork::cli::main();
    let _ = std::io::Write::flush(&mut std::io::stdout());
    // An ordinary exit has the allocator hand its pages back one by one, which a large no-op would notice.
    signal_hook::low_level::exit(status.into())
}
