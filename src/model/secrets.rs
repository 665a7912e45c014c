//! The one place that knows what is secret: declared variables, and credentials in URLs.

use memchr::memmem;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::RwLock;

const MASK: &[u8] = b"***";

/// A URL's password is masked on its own only from this length on; shorter ones are too often plain words.
const DISTINCTIVE: usize = 8;

/// Longest first, so that a secret that holds another is masked whole.
static KNOWN: RwLock<Vec<Vec<u8>>> = RwLock::new(Vec::new());

/// Masks `secret` from now on, in every log and message.
pub fn register(secret: &[u8]) {
    let secret = secret.trim_ascii();
    let mut known = KNOWN.write().unwrap();
    if !secret.is_empty() && !known.iter().any(|other| other == secret) {
        known.push(secret.to_vec());
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    }
}

/// Registers the credentials of every URL in `text`, and returns each as it stands there, with its `@`.
pub fn register_credentials(text: &str) -> Vec<Vec<u8>> {
    let register_one = |range: Range<usize>| {
        let user_info = &text[range.start..range.end - 1];
        let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        if !password.is_empty() {
            register(user_info.as_bytes());
        }
        // A token may stand in the user's place, with no password or a fixed word for one.
        let token = if matches!(password, "" | "x-oauth-basic") { user } else { password };
        if token.len() >= DISTINCTIVE {
            register(token.as_bytes());
        }
        text[range].as_bytes().to_vec()
    };
    credentials(text).map(register_one).collect()
}

/// Where `user:password@` or `token@` stands in URLs. The user of `ssh://git@host` is no credential.
fn credentials(text: &str) -> impl Iterator<Item = Range<usize>> {
    memmem::find_iter(text.as_bytes(), "://").filter_map(|colon| {
        let start = colon + 3;
        let rest = &text[start..];
        let authority =
            &rest[..rest.find(|c: char| c.is_whitespace() || "/\"'\\<>`".contains(c)).unwrap_or(rest.len())];
        let user_info = &authority[..authority.rfind('@')?];
        let is_web = text[..colon].ends_with("http") || text[..colon].ends_with("https");
        // `$TOKEN` in a script names a secret and is none.
        let is_literal = !user_info.starts_with('$') && !user_info.contains(":$");
        ((is_web || user_info.contains(':')) && is_literal).then(|| start..start + user_info.len() + 1)
    })
}

pub fn has_credentials(text: &str) -> bool {
    credentials(text).next().is_some()
}

pub fn strip_credentials(text: &str) -> Cow<'_, str> {
    let mut stripped = String::new();
    let mut done = 0;
    for range in credentials(text) {
        stripped.push_str(&text[done..range.start]);
        done = range.end;
    }
    if done == 0 { Cow::Borrowed(text) } else { Cow::Owned(stripped + &text[done..]) }
}

/// A message that is safe to show or store.
pub fn mask(text: &str) -> String {
    let mut masker = Masker::default();
    let mut masked = masker.feed(strip_credentials(text).as_bytes());
    masked.extend(masker.finish());
    String::from_utf8_lossy(&masked).into_owned()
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
        let known = KNOWN.read().unwrap();
        let text = std::mem::take(&mut self.held);
        if known.is_empty() {
            return text;
        }
        let unfinished = |start: &usize| {
            known.iter().any(|secret| secret.len() > text.len() - start && secret.starts_with(&text[*start..]))
        };
        let mut end = (text.len().saturating_sub(known[0].len())..text.len())
            .find(unfinished)
            .filter(|_| !is_end)
            .unwrap_or(text.len());
        let mut found: Vec<Range<usize>> = known
            .iter()
            .flat_map(|secret| memmem::find_iter(&text, secret).map(|start| start..start + secret.len()))
            .collect();
        found.sort_by_key(|range| range.start);
        let mut masked = Vec::with_capacity(text.len());
        let mut done = 0;
        for range in found {
            if range.start >= end {
                break;
            }
            if range.start >= done {
                masked.extend(&text[done..range.start]);
                masked.extend(MASK);
            }
            done = done.max(range.end);
            end = end.max(done);
        }
        masked.extend(&text[done..end]);
        self.held = text[end..].to_vec();
        masked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_leave_urls_and_nothing_else_does() {
        assert_eq!(strip_credentials("a https://me:p@ss@host/x@y b http://tok@h"), "a https://host/x@y b http://h");
        for kept in ["ssh://git@host/x", "git@host:x", "https://host/a@b", "https://me:$TOKEN@host"] {
            assert_eq!(strip_credentials(kept), kept);
        }
    }

    #[test]
    fn a_secret_is_masked_wherever_the_stream_is_cut() {
        register(b"abcab-made-up");
        let text = b"ab abcab-made-upabcab-made-up abcab";
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let mut masker = Masker::default();
            let mut masked: Vec<u8> = text.chunks(random.usize(1..20)).flat_map(|chunk| masker.feed(chunk)).collect();
            masked.extend(masker.finish());
            assert_eq!(str::from_utf8(&masked).unwrap(), "ab ****** abcab");
        }
    }
}
