//! The parts of a log worth showing: the first real error, and the end. Memory stays flat, whatever the log's size.

use super::printable;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

const LONGEST_LINE: usize = 500;
const AFTER_ERROR: usize = 4;
/// How far into a log the first error is looked for.
const SEARCHED: u64 = 64 << 20;

const SIGNS: &[&str] = &[
    "error:",
    "Error:",
    "ERROR:",
    "[ERROR]",
    "CMake Error",
    "fatal:",
    "undefined reference",
    "command not found",
    "unbound variable",
    "Segmentation fault",
];
const FALSE_SIGNS: &[&str] = &["warning:", "Warning", "-- Performing Test", "-- Looking for", "(ignored)", "kiln: "];

fn shortened(line: &[u8]) -> String {
    // A progress meter rewrites its line, and the last state is what counts.
    let line = line.trim_ascii_end().rsplit(|&byte| byte == b'\r').next().unwrap_or_default();
    let text = printable(&line[..line.len().min(LONGEST_LINE)]);
    text.trim_end().to_owned() + if line.len() > LONGEST_LINE { " …" } else { "" }
}

/// The last lines, and where in the file they start.
pub(super) fn tail(log: &Path, count: usize) -> (Vec<String>, u64) {
    let mut bytes = Vec::new();
    let Ok(mut file) = std::fs::File::open(log) else { return (Vec::new(), 0) };
    let start = file.metadata().map_or(0, |metadata| metadata.len().saturating_sub((count * LONGEST_LINE) as u64));
    let _ = file
        .seek(SeekFrom::Start(start))
        .and_then(|_| file.take((count * LONGEST_LINE) as u64).read_to_end(&mut bytes));
    let lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
    let (skipped, shown) = lines.split_at(lines.len().saturating_sub(count));
    (
        shown.iter().map(|line| shortened(line)).collect(),
        start + skipped.iter().map(|line| line.len() as u64).sum::<u64>(),
    )
}

/// The first line before `end` that reports an error, its number, and a few lines after it.
fn first_error(log: &Path, end: u64) -> Option<(usize, Vec<String>)> {
    let mut reader = BufReader::new(std::fs::File::open(log).ok()?.take(end.min(SEARCHED)));
    let mut next_line = || {
        let mut line = Vec::new();
        reader.by_ref().take(2 * LONGEST_LINE as u64).read_until(b'\n', &mut line).ok().filter(|&count| count > 0)?;
        if !line.ends_with(b"\n") {
            reader.skip_until(b'\n').ok()?;
        }
        Some(line)
    };
    let has =
        |line: &[u8], signs: &[&str]| signs.iter().any(|sign| memchr::memmem::find(line, sign.as_bytes()).is_some());
    let (index, first) =
        std::iter::from_fn(&mut next_line).enumerate().find(|(_, line)| has(line, SIGNS) && !has(line, FALSE_SIGNS))?;
    Some((
        index + 1,
        [first]
            .into_iter()
            .chain(std::iter::from_fn(next_line).take(AFTER_ERROR))
            .map(|line| shortened(&line))
            .collect(),
    ))
}

/// Indented lines for a failure message.
pub(super) fn of_failure(log: &Path) -> String {
    let (end, start) = tail(log, 20);
    let quoted = |lines: &[String]| lines.iter().map(|line| format!("  | {line}\n")).collect::<String>();
    let mut excerpt = first_error(log, start).map_or(String::new(), |(number, lines)| {
        format!("  the first error, on line {number} of the log:\n{}", quoted(&lines))
    });
    excerpt += &format!("{}{}", if start > 0 { "  the end of the log:\n" } else { "" }, quoted(&end));
    let missing = end.iter().find_map(|line| line.strip_suffix(": command not found")?.rsplit(": ").next());
    excerpt + &missing.map_or(String::new(), |program| format!("  {}\n", crate::exec::missing_tool(program)))
}
