//! Links the program at a fixed address. Otherwise every start rewrites some 30,000 pointers, many of them for the
//! remote clients, and a small no-op build is mostly the start. Libraries, heap and stack are still placed at random.

fn main() {
    let setting = |name| std::env::var(name).unwrap_or_default();
    if setting("CARGO_CFG_TARGET_ENV") == "gnu" && !setting("CARGO_CFG_TARGET_FEATURE").contains("crt-static") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
