//! A trail: copies of the entries that one build used, under one name.
//!
//! A key follows from its dependencies' results, so asking key by key costs a round trip for each level of the graph.
//! A trail answers for all levels at once. Its records are checked like any other, and where it has none that holds,
//! the key's own entry is asked.

use super::format::{Entry, Offer};
use super::{Link, Remote};
use crate::disk;
use crate::model::{Digest, Map};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use tokio::sync::OnceCell;

/// Bytes before compression. The entries that do not fit are asked for one by one.
const LONGEST: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Trail {
    name: OnceLock<Digest>,
    entries: OnceCell<Map<Digest, Arc<Entry>>>,
    /// This build has published a record.
    is_outdated: AtomicBool,
}

impl Trail {
    pub(super) fn outdate(&self) {
        self.is_outdated.store(true, Ordering::Relaxed);
    }
}

impl Link {
    pub(super) async fn fetch_trail(&self) {
        let Some(&name) = self.trail.name.get() else { return };
        let fetch = async || {
            let entries: Vec<Entry> = self.read_entry(name).await.ok().flatten().unwrap_or_default();
            self.fetch_facts(entries.iter().flat_map(|entry| &entry.offers).collect::<Vec<_>>()).await;
            entries.into_iter().map(|entry| (entry.key, entry.into())).collect()
        };
        self.trail.entries.get_or_init(fetch).await;
    }
}

impl Remote {
    /// Has this trail fetched along with the first key that is asked about.
    pub fn follow(&self, name: Digest) {
        let _ = self.link.trail.name.set(name);
    }

    /// Never waits. Empty if the trail has nothing for the key.
    pub fn on_trail(&self, key: Digest) -> Arc<Entry> {
        self.link.trail.entries.get().and_then(|entries| entries.get(&key)).cloned().unwrap_or_default()
    }

    /// Where a key's result is, from what is known already if that tells.
    pub fn offer(&self, key: Digest, result: Digest) -> Option<Offer> {
        self.known_offer(key, result).or_else(|| self.entry(key).offer_of(result))
    }

    fn known_offer(&self, key: Digest, result: Digest) -> Option<Offer> {
        let asked = self.link.entries.lock().unwrap().get(&key).and_then(|entry| entry.offer_of(result));
        asked.or_else(|| self.on_trail(key).offer_of(result))
    }

    /// Writes the trail of these keys and results, if this build has published any. A failure has had its warning.
    pub fn leave_trail(&self, name: Digest, used: impl Iterator<Item = (Digest, Digest)>) {
        if !self.link.trail.is_outdated.swap(false, Ordering::Relaxed) {
            return;
        }
        let mut length = 0;
        let entries =
            used.filter_map(|(key, result)| Some(Entry { key, offers: vec![self.known_offer(key, result)?] }));
        let fits = |entry: &Entry| {
            length += disk::encoded_size(entry);
            length <= LONGEST
        };
        let _ = self.write_entry(name, &entries.take_while(fits).collect::<Vec<_>>(), Vec::new());
    }
}
