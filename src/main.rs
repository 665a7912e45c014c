#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Rust allocates before `main`, so the allocator's options are set from here, just after its own start.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = keep_to_small_pages;

/// Each thread's few bytes would take huge pages of their own, and a virtual machine that has handed idle memory back
/// needs milliseconds for each.
extern "C" fn keep_to_small_pages() {
    mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 0);
}

fn main() {
    let status = kilnwork::cli::main();
    let _ = std::io::Write::flush(&mut std::io::stdout());
    // An ordinary exit has the allocator hand its pages back one by one, which a large no-op would notice.
    signal_hook::low_level::exit(status.into())
}
