//! Masks the secrets that this process has met, in logs and messages.

use super::spellings::{self, Matches, Needle};
use super::urls::MASK;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::RwLock;

static MASKED: RwLock<BTreeMap<Vec<u8>, Vec<Needle>>> = RwLock::new(BTreeMap::new());

/// Masks `secret` from now on, in every log and message.
pub fn register(secret: &[u8]) {
    let secret = secret.trim_ascii();
    if !secret.is_empty() && !MASKED.read().unwrap().contains_key(secret) {
        MASKED.write().unwrap().insert(secret.to_vec(), spellings::needles(secret));
    }
}

/// Masks a stream, in which a secret may be split between two writes.
#[derive(Default)]
pub struct Masker {
    held: Vec<u8>,
}

impl Masker {
    /// Returns what is safe to pass on. It holds back an end that could be the start of a secret.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend(bytes);
        self.release(false)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.release(true)
    }

    fn release(&mut self, is_end: bool) -> Vec<u8> {
        let text = std::mem::take(&mut self.held);
        let mut matches = Matches::default();
        MASKED.read().unwrap().values().flatten().for_each(|needle| needle.search(&text, &mut matches));
        let mut end = matches.unfinished.filter(|_| !is_end).unwrap_or(text.len());
        let mut masked = Vec::with_capacity(text.len());
        let mut done = 0;
        for range in merged(matches.whole) {
            if range.end > end {
                end = end.min(range.start);
                break;
            }
            masked.extend(&text[done..range.start]);
            masked.extend(MASK.as_bytes());
            done = range.end;
        }
        masked.extend(&text[done..end]);
        self.held = text[end..].to_vec();
        masked
    }
}

/// In order, with those that overlap made one.
pub(super) fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, earlier| {
        let overlaps = next.start < earlier.end;
        earlier.end = if overlaps { earlier.end.max(next.end) } else { earlier.end };
        overlaps
    });
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;
    use base64::Engine;
    use base64::engine::general_purpose::{STANDARD, URL_SAFE};
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

    fn in_pieces(text: &str, random: &mut fastrand::Rng) -> String {
        let mut masker = Masker::default();
        let mut masked: Vec<u8> =
            text.as_bytes().chunks(random.usize(1..20)).flat_map(|chunk| masker.feed(chunk)).collect();
        masked.extend(masker.finish());
        String::from_utf8(masked).unwrap()
    }

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        register(b"abcab-made-up");
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..100 {
            assert_eq!(in_pieces("ab abcab-made-upabcab-made-up abcab", &mut random), "ab ****** abcab");
        }
    }

    #[test]
    fn any_secret_is_masked_in_every_encoding() {
        let mut random = fastrand::Rng::with_seed(3);
        let odd = ["'", "\"", " ", "\n", "\r\n", "\\", "/", "é", "&", "%", "+", "?"];
        for _ in 0..12 {
            let parts: Vec<String> = (0..4).map(|_| format!("Z{}", random.u16(1000..))).collect();
            let secret = parts.iter().fold("Q".to_owned(), |text, part| text + odd[random.usize(..odd.len())] + part);
            register(secret.as_bytes());
            let json = serde_json::to_string(&secret).unwrap();
            let words = secret.split_whitespace().collect::<Vec<_>>().join(" ");
            let percent = utf8_percent_encode(&secret, NON_ALPHANUMERIC).to_string();
            for form in [&json[1..json.len() - 1], &words, &percent, &secret.replace('\'', "'\\''")] {
                assert_eq!(in_pieces(&format!("<{form}>"), &mut random), "<***>", "{form}");
            }
            for (user, alphabet) in [("me:", STANDARD), ("you:", URL_SAFE), ("them:", STANDARD)] {
                let masked = in_pieces(&alphabet.encode(format!("{user}{secret}")), &mut random);
                assert!(masked.contains(MASK) && masked.len() <= 13, "{masked}");
            }
        }
    }
}
