//! Streams a URL, with the user's proxies, certificates and `.netrc`.

use crate::disk;
use anyhow::{Context, Result};
use std::io::Read;
use std::sync::OnceLock;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

const CONNECT_LIMIT: Duration = Duration::from_secs(20);
/// How long a server may say nothing.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

fn client() -> Result<reqwest::blocking::Client> {
    static CLIENT: OnceLock<reqwest::blocking::Client> = OnceLock::new();
    if let Some(client) = CLIENT.get() {
        return Ok(client.clone());
    }
    let builder = reqwest::blocking::Client::builder().user_agent(concat!("kiln/", env!("CARGO_PKG_VERSION")));
    // After a redirect, the referrer would show the next server a token in the query.
    let builder = builder.referer(false);
    let client = builder.connect_timeout(CONNECT_LIMIT).timeout(SILENCE_LIMIT).build().context("cannot set up HTTP")?;
    Ok(CLIENT.get_or_init(|| client).clone())
}

/// Whether trying again might help.
pub(super) fn is_transient(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<reqwest::Error>() {
        Some(error) => {
            error.status().is_none_or(|status| status.is_server_error() || matches!(status.as_u16(), 408 | 429))
        }
        None => error.is::<Broken>(),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the connection broke")]
struct Broken;

/// Calls `take` with each chunk and the whole length, and with an empty chunk whenever the server is quiet.
pub(super) fn get(url: &str, mut take: impl FnMut(&[u8], Option<u64>) -> Result<()>) -> Result<()> {
    let url = url::Url::parse(url).context("this is not a URL")?;
    let mut request = client()?.get(url.clone());
    if let Some((login, password)) = netrc_login(&url).filter(|_| url.username().is_empty()) {
        request = request.basic_auth(login, Some(password));
    }
    // On a thread of its own, so that a stalled server cannot hold up Ctrl-C or a timeout.
    let (sender, receiver) = sync_channel(4);
    let transfer = std::thread::spawn(move || -> Result<()> {
        let mut response =
            request.send().and_then(|response| response.error_for_status()).map_err(reqwest::Error::without_url)?;
        let length = response.content_length();
        loop {
            let mut chunk = Vec::with_capacity(disk::CHUNK);
            if response.by_ref().take(disk::CHUNK as u64).read_to_end(&mut chunk).context(Broken)? == 0 {
                return Ok(());
            }
            sender.send((chunk, length))?;
        }
    });
    loop {
        match receiver.recv_timeout(Duration::from_millis(100)) {
            Ok((chunk, length)) => take(&chunk, length)?,
            Err(RecvTimeoutError::Timeout) => take(&[], None)?,
            Err(RecvTimeoutError::Disconnected) => return transfer.join().expect("the transfer does not panic"),
        }
    }
}

/// The login and password that `.netrc` has for a URL's host.
pub fn netrc_login(url: &url::Url) -> Option<(String, String)> {
    let entry = netrc::Netrc::new().ok()?.hosts.remove(url.host_str()?)?;
    crate::model::secrets::register(entry.password.as_bytes());
    Some((entry.login, entry.password))
}
