//! Finds the expressions in a text.

use crate::yaml::Mistake;

pub(super) const OPEN: &str = "${{";

/// Written text at even positions and expressions at odd ones, so always an odd number of parts.
pub(super) fn split(text: &str) -> Result<Vec<&str>, Mistake> {
    let mut parts = Vec::new();
    let mut rest = text;
    while let Some((written, after)) = rest.split_once(OPEN) {
        let unclosed = || {
            Mistake::unplaced("this `${{` is never closed")
                .near(OPEN)
                .help("end it with `}}`, or write ${{ '${{' }} for the text itself")
        };
        let end = closing(after).ok_or_else(unclosed)?;
        parts.extend([written, after[..end].trim()]);
        rest = &after[end + 2..];
    }
    parts.push(rest);
    Ok(parts)
}

/// The first `}}` that is in no string and closes no map.
fn closing(text: &str) -> Option<usize> {
    let (mut quote, mut depth, mut is_escaped) = (None, 0usize, false);
    text.char_indices().find_map(|(at, c)| {
        match (quote, c) {
            _ if is_escaped => is_escaped = false,
            (Some(_), '\\') => is_escaped = true,
            (Some(open), _) if open == c => quote = None,
            (Some(_), _) => {}
            (None, '\'' | '"') => quote = Some(c),
            (None, '{') => depth += 1,
            (None, '}') if depth > 0 => depth -= 1,
            (None, '}') if text[at..].starts_with("}}") => return Some(at),
            _ => {}
        }
        None
    })
}
