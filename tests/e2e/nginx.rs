//! nginx's settings, for the tests and the benchmarks.

/// All that it writes stays in `folder`. `server` is the inside of the `server` block, after `listen ADDRESS`.
pub(crate) fn configuration(folder: &str, port: u16, server: &str) -> String {
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|name| format!("{name}_temp_path {folder};"));
    format!(
        "daemon off; master_process off; pid {folder}/pid; events {{ worker_connections 1000; }}
        http {{ access_log off; error_log /dev/null; sendfile on; client_max_body_size 0; {}
        server {{ listen 127.0.0.1:{port} {server} }} }}",
        temporary.concat()
    )
}

/// What makes a `server` block a cache that takes PUT.
pub(crate) fn cache_in(folder: &str) -> String {
    format!("root {folder}/served; dav_methods PUT; create_full_put_path on;")
}
