//! Shared caches and remote workers. It knows stored trees and records, and nothing of graphs.
//!
//! Every back end holds the same two things: *entries* under a name, and *blobs* under their SHA-256. A key's entry
//! has its records, each with a manifest that says which blobs hold its files. Nothing that comes back is trusted
//! before it is verified, and any failure of the server costs one warning and ends its use for this build.

#[cfg(feature = "remote")]
mod credentials;
#[cfg(feature = "remote")]
mod execute;
mod format;
#[cfg(feature = "remote")]
mod objects;
mod pull;
mod push;
#[cfg(feature = "remote")]
mod reapi;
mod run;
mod trail;
mod transport;

pub use format::{Entry, Manifest, Offer};
pub use transport::{Action, BlobId, Executed, Settings};

use crate::disk;
use crate::exec::cancel;
use crate::model::{Digest, Fact, Listener, Map, Set, secrets};
use anyhow::{Result, anyhow};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{OnceCell, Semaphore, watch};
use transport::{Denied, Transport};

/// Small requests in flight, and blobs in flight. The second bounds memory.
const MOST_REQUESTS: usize = 128;
const MOST_BLOBS: usize = 24;
/// A transfer gets the timeout, and on top of that the time that it takes at this many bytes a second.
const SLOWEST: u64 = 64 << 10;

pub struct Remote {
    link: Arc<Link>,
    runtime: Option<tokio::runtime::Runtime>,
}

/// What tasks share.
struct Link {
    /// The URL without its credentials.
    name: String,
    transport: Box<dyn Transport>,
    timeout: Duration,
    listener: Arc<dyn Listener>,
    is_down: watch::Sender<bool>,
    /// It has lost or damaged a blob, so what it claims to have is sent again.
    is_distrusted: AtomicBool,
    requests: Semaphore,
    blobs: Arc<Semaphore>,
    entries: Mutex<Map<Digest, Arc<Entry>>>,
    facts: Mutex<Map<Digest, Arc<FetchedFacts>>>,
    sent_facts: Mutex<Set<BlobId>>,
    trail: trail::Trail,
}

type FetchedFacts = OnceCell<Option<Arc<Vec<Fact>>>>;

/// The server cannot be used any more in this build, and the user has been told.
#[derive(Debug, thiserror::Error)]
#[error("the remote server is unavailable")]
pub struct Unavailable;

impl Remote {
    /// Checks the URL and the credentials' form. The server is first asked when something is wanted of it.
    pub fn connect(url: &str, settings: &Settings, listener: Arc<dyn Listener>) -> Result<Remote> {
        secrets::register_as(url, secrets::Reading::Address);
        settings
            .headers
            .iter()
            .flat_map(|(_, value)| value.rsplit(' ').next())
            .for_each(|token| secrets::register(token.as_bytes()));
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        let transport = runtime.block_on(async { transport::open(url, settings) })?;
        let link = Link {
            name: secrets::public_address(url).into_owned(),
            transport,
            timeout: settings.timeout,
            listener,
            is_down: watch::Sender::new(false),
            is_distrusted: AtomicBool::new(false),
            requests: Semaphore::new(MOST_REQUESTS),
            blobs: Arc::new(Semaphore::new(MOST_BLOBS)),
            entries: Mutex::default(),
            facts: Mutex::default(),
            sent_facts: Mutex::default(),
            trail: trail::Trail::default(),
        };
        Ok(Remote { link: Arc::new(link), runtime: Some(runtime) })
    }

    fn runtime(&self) -> &tokio::runtime::Runtime {
        self.runtime.as_ref().expect("it is there until the drop")
    }

    /// The URL without its credentials.
    pub fn name(&self) -> &str {
        &self.link.name
    }

    pub fn is_down(&self) -> bool {
        *self.link.is_down.borrow()
    }

    /// Whether the user has been warned of it.
    pub fn has_failed(&self) -> bool {
        self.is_down() || self.link.is_distrusted.load(Ordering::Relaxed)
    }

    /// Whether [`Remote::entry`] would answer without waiting.
    pub fn knows(&self, key: Digest) -> bool {
        self.is_down() || self.link.entries.lock().unwrap().contains_key(&key)
    }

    /// Looks a key up in the background, and calls `then` once [`Remote::knows`] it.
    pub fn ask(&self, key: Digest, then: impl FnOnce() + Send + 'static) {
        let link = self.link.clone();
        self.runtime().spawn(async move {
            tokio::join!(link.look_up(key), link.fetch_trail());
            then();
        });
    }

    /// Empty if the server has nothing or cannot be reached.
    pub fn entry(&self, key: Digest) -> Arc<Entry> {
        let known = self.link.entries.lock().unwrap().get(&key).cloned();
        known.unwrap_or_else(|| self.runtime().block_on(self.link.look_up(key)))
    }

    /// A list of facts that an entry has named.
    pub fn facts(&self, digest: Digest) -> Option<Arc<Vec<Fact>>> {
        self.link.facts.lock().unwrap().get(&digest)?.get()?.clone()
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // A request to a stalled server must not hold up the exit.
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

impl Link {
    /// Runs one request that moves about `size` bytes. If it fails or takes too long, the server is given up.
    async fn request<T>(&self, size: u64, request: impl Future<Output = Result<T>>) -> Result<T> {
        let limited = async {
            let _permit = self.requests.acquire().await?;
            let limit = self.timeout + Duration::from_secs(size / SLOWEST);
            tokio::time::timeout(limit, request)
                .await
                .unwrap_or_else(|_| Err(anyhow!("no answer in {}", humantime::format_duration(limit))))
        };
        let mut is_down = self.is_down.subscribe();
        let interrupted = async {
            while !cancel::is_requested() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::select! {
            biased;
            _ = is_down.wait_for(|is_down| *is_down) => Err(Unavailable.into()),
            () = interrupted => Err(cancel::Interrupted.into()),
            outcome = limited => outcome.map_err(|error| self.give_up(&error)),
        }
    }

    fn give_up(&self, error: &anyhow::Error) -> anyhow::Error {
        if !self.is_down.send_replace(true) {
            let what = if error.is::<Denied>() {
                format!("{error}")
            } else {
                format!("cannot be used ({})", error.root_cause().to_string().lines().next().unwrap_or_default())
            };
            self.listener.note(None, &format!("{} {what}; going on without it", self.name));
        }
        Unavailable.into()
    }

    /// For a blob that is missing or wrong.
    fn distrust(&self) -> anyhow::Error {
        if !self.is_distrusted.swap(true, Ordering::Relaxed) {
            self.listener.note(
                None,
                &format!("{} has lost or damaged a result that it lists; what needs it is built again", self.name),
            );
        }
        crate::store::Damaged.into()
    }

    /// A blob, verified and decompressed.
    async fn blob(&self, id: BlobId) -> Result<Vec<u8>> {
        let bytes = if id.size <= format::LARGEST_BLOB {
            self.request(id.size, self.transport.get_blob(id)).await?
        } else {
            None
        };
        let unpacked = tokio::task::spawn_blocking(move || format::unpack(id, &bytes?)).await?;
        unpacked.ok_or_else(|| self.distrust())
    }

    async fn read_entry<T: serde::de::DeserializeOwned>(&self, name: Digest) -> Result<Option<T>> {
        let bytes = self.request(0, self.transport.get_entry(name)).await?;
        Ok(bytes.and_then(|bytes| disk::unseal(&format::decompress(&bytes)?)))
    }

    async fn look_up(&self, key: Digest) -> Arc<Entry> {
        let entry =
            self.read_entry::<Entry>(key).await.ok().flatten().filter(|entry| entry.key == key).unwrap_or_default();
        self.fetch_facts(&entry.offers).await;
        self.entries.lock().unwrap().entry(key).or_insert_with(|| entry.into()).clone()
    }

    /// Each list is fetched once, however many records name it.
    async fn fetch_facts(&self, offers: impl IntoIterator<Item = &Offer>) {
        let named: Map<Digest, BlobId> =
            offers.into_iter().filter_map(|offer| offer.record.host_facts.zip(offer.facts)).collect();
        let fetch = async |(digest, id)| {
            let cell = self.facts.lock().unwrap().entry(digest).or_default().clone();
            let read = async || disk::unseal(&self.blob(id).await.ok().filter(|bytes| Digest::of(bytes) == digest)?);
            cell.get_or_init(read).await;
        };
        futures_util::future::join_all(named.into_iter().map(fetch)).await;
    }
}
