//! The shapes that a secret takes in a command's output: quoted, escaped, encoded, or cut into lines and words.

use super::urls::DISTINCTIVE;
use base64::Engine;
use memchr::memmem;
use std::ops::Range;

/// The most white space that may stand for one gap in a secret.
const WIDEST_GAP: usize = 200;

/// Something to mask, as a row of units that can each be spelled in several ways.
pub(super) struct Needle(Vec<Unit>);

struct Unit {
    spellings: Vec<Vec<u8>>,
    repeats: bool,
}

#[derive(Default)]
pub(super) struct Matches {
    pub whole: Vec<Range<usize>>,
    /// The first place from which more text could still make a match.
    pub unfinished: Option<usize>,
}

/// All that would give `secret` away.
pub(super) fn needles(secret: &[u8]) -> Vec<Needle> {
    let text = String::from_utf8_lossy(secret).replace("\\n", "\n");
    let mut pieces: Vec<&[u8]> = pieces(&text).map(str::as_bytes).chain([secret]).collect();
    pieces.sort_unstable();
    pieces.dedup();
    pieces.into_iter().map(Needle::escaped).chain(in_base64(secret)).collect()
}

/// Whether meeting it by chance is unlikely. `password`, `service_account` and `example.org` are not.
pub(super) fn is_distinctive(text: &str) -> bool {
    let is_word = |word: &str| word.len() <= 14 && word.bytes().skip(1).all(|byte| byte.is_ascii_lowercase());
    let is_plain = text.split(['_', '.', '/', ':', '[', ']']).all(is_word);
    text.len() >= DISTINCTIVE && !is_plain && text.contains(char::is_alphanumeric)
}

/// Its lines and words, but for the frame of a PEM file and the names in a file of settings.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.split(['\n', '\r']).flat_map(|line| line.split("-----")).map(str::trim);
    let lines = lines.filter(|line| !line.starts_with("BEGIN ") && !line.starts_with("END "));
    let words = lines.clone().flat_map(|line| {
        let value = line.split_once(": ").or_else(|| line.split_once(" = ")).map_or(line, |(_, value)| value);
        value.split(|c: char| c.is_whitespace() || "\"'\\,;{}".contains(c))
    });
    let values = words.clone().filter_map(|word| Some(word.split_once(['=', ':'])?.1));
    lines.chain(words).chain(values).filter(|piece| is_distinctive(piece))
}

/// Base64 takes three bytes at a time, so the secret has three forms, by how much stands before it.
fn in_base64(secret: &[u8]) -> Vec<Needle> {
    let mut needles = Vec::new();
    for before in 0..3 {
        let encoded = base64::engine::general_purpose::STANDARD.encode([&[0; 2][..before], secret].concat());
        let own = &encoded.as_bytes()[(before * 8).div_ceil(6)..(before + secret.len()) * 8 / 6];
        // A search starts from four letters on one line. The second needle is for a line that ends among them.
        let starts = [own, own.get(4..).unwrap_or_default()];
        needles.extend(starts.into_iter().filter(|letters| letters.len() >= DISTINCTIVE).map(Needle::wrapped));
    }
    needles
}

/// How shells, JSON, URLs and XML write a character.
fn escapes(c: char) -> Vec<Vec<u8>> {
    let plain = c.to_string();
    let by_byte = |escape: fn(u8) -> String| plain.bytes().map(escape).collect::<String>();
    let by_half = |escape: fn(&u16) -> String| c.encode_utf16(&mut [0; 2]).iter().map(escape).collect::<String>();
    let named: &[&str] = match c {
        '\'' => &["'\\''", "'\"'\"'", "&apos;", "&#39;", "&#x27;"],
        '"' => &["&quot;"],
        '&' => &["&amp;"],
        '<' => &["&lt;"],
        '>' => &["&gt;"],
        ' ' => &["+", "' '"],
        '\n' => &["\\n"],
        '\r' => &["\\r"],
        '\t' => &["\\t"],
        _ => &[],
    };
    let coded = [
        format!("\\{c}"),
        by_byte(|byte| format!("%{byte:02X}")),
        by_byte(|byte| format!("%{byte:02x}")),
        by_byte(|byte| format!("\\x{byte:02x}")),
        by_byte(|byte| format!("\\{byte:03o}")),
        by_half(|half| format!("\\u{half:04X}")),
        by_half(|half| format!("\\u{half:04x}")),
        plain.clone(),
    ];
    let mut all: Vec<Vec<u8>> =
        coded.into_iter().map(String::into_bytes).chain(named.iter().map(|&name| name.into())).collect();
    all.dedup();
    all
}

impl Unit {
    fn one_of(spellings: Vec<Vec<u8>>) -> Unit {
        Unit { spellings, repeats: false }
    }

    /// Where it can end, if it starts at one of `starts`. Notes if the text ends too soon to tell.
    fn ends(&self, text: &[u8], starts: &[usize], is_cut: &mut bool) -> Vec<usize> {
        let mut ends = Vec::new();
        for &start in starts {
            for spelling in &self.spellings {
                if text[start..].starts_with(spelling) {
                    ends.push(start + spelling.len());
                } else {
                    *is_cut |= spelling.starts_with(&text[start..]);
                }
            }
        }
        ends.sort_unstable();
        ends.dedup();
        ends
    }
}

impl Needle {
    /// Letters and digits stay as they are under every kind of quoting. Any white space stands for any other.
    fn escaped(secret: &[u8]) -> Needle {
        let mut units = Vec::new();
        for chunk in secret.utf8_chunks() {
            let mut rest = chunk.valid();
            while let Some(c) = rest.chars().next() {
                let after = if c.is_ascii_alphanumeric() {
                    let after = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric());
                    units.push(Unit::one_of(vec![rest[..rest.len() - after.len()].into()]));
                    after
                } else if c.is_ascii_whitespace() {
                    let spellings = [' ', '\t', '\n', '\r', '\x0c'].into_iter().flat_map(escapes).collect();
                    units.push(Unit { spellings, repeats: true });
                    rest.trim_ascii_start()
                } else {
                    units.push(Unit::one_of(escapes(c)));
                    &rest[c.len_utf8()..]
                };
                rest = after;
            }
            units.extend((!chunk.invalid().is_empty()).then(|| Unit::one_of(vec![chunk.invalid().into()])));
        }
        Needle(units)
    }

    /// Base64 in either alphabet, with lines of any length.
    fn wrapped(letters: &[u8]) -> Needle {
        let for_urls = |letter: &u8| match letter {
            b'+' => b'-',
            b'/' => b'_',
            other => *other,
        };
        let (head, rest) = letters.split_at(4);
        let head = Unit::one_of(vec![head.into(), head.iter().map(for_urls).collect()]);
        let rest = rest.iter().map(|letter| {
            let lines = [&b""[..], b"\n", b"\r\n"].map(|end| [end, &[*letter]].concat());
            let others =
                (!letter.is_ascii_alphanumeric()).then(|| [vec![for_urls(letter)], format!("%{letter:02X}").into()]);
            Unit::one_of(lines.into_iter().chain(others.into_iter().flatten()).collect())
        });
        Needle(std::iter::once(head).chain(rest).collect())
    }

    pub(super) fn search(&self, text: &[u8], matches: &mut Matches) {
        for spelling in self.0.first().into_iter().flat_map(|unit| &unit.spellings) {
            let finder = memmem::Finder::new(spelling);
            let after = |from: usize| Some(from + finder.find(&text[from..])?);
            let near_end = text.len().saturating_sub(spelling.len() - 1)..text.len();
            let cut = near_end.filter(|&start| spelling.starts_with(&text[start..]));
            for start in std::iter::successors(after(0), |start| after(start + 1)).chain(cut) {
                let mut is_cut = false;
                matches.whole.extend(self.end_from(text, start, &mut is_cut).map(|end| start..end));
                if is_cut {
                    matches.unfinished = Some(matches.unfinished.map_or(start, |other| other.min(start)));
                }
            }
        }
    }

    fn end_from(&self, text: &[u8], start: usize, is_cut: &mut bool) -> Option<usize> {
        let mut ends = vec![start];
        for unit in &self.0 {
            ends = unit.ends(text, &ends, is_cut);
            ends.first()?;
            let mut latest = if unit.repeats { ends.clone() } else { Vec::new() };
            while !latest.is_empty() && ends.len() < WIDEST_GAP {
                latest = unit.ends(text, &latest, is_cut);
                ends.extend(&latest);
            }
        }
        ends.into_iter().max()
    }
}
