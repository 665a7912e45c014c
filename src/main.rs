#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let status = kilnwork::cli::main();
    let _ = std::io::Write::flush(&mut std::io::stdout());
    // An ordinary exit has the allocator hand its pages back one by one, which a large no-op would notice.
    signal_hook::low_level::exit(status.into())
}
