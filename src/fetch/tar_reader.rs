//! Reads a tar stream member by member, as GNU tar does. It knows nothing of where members go.
//!
//! The `tar` crate decodes the headers. Its own reader is not used, since it splits pax records at line breaks,
//! drops those that it cannot read, and hands out a pax sparse file without its holes and under a made-up name.

use crate::model::Bytes;
use anyhow::{Context, Result, bail, ensure};
use std::io::{self, BufRead, Read};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

const BLOCK: u64 = 512;
/// Bounds a long name, or the pax records of one member.
const LARGEST_EXTENSION: u64 = 64 << 20;
const MOST_EXTENTS: usize = 4 << 20;
const DAMAGED: &str = "it is damaged, or no archive at all";

pub(super) enum Member<'a> {
    Folder,
    File {
        content: &'a mut dyn Read,
        executable: bool,
    },
    Link(Vec<u8>),
    /// Another name for an earlier file.
    Copy(Vec<u8>),
}

/// Pax records in their order, which matters: a key may repeat.
#[derive(Clone, Default)]
struct Records(Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// Each record is `LENGTH KEY=VALUE\n`, and a value may hold any bytes.
    fn add(&mut self, mut text: &[u8]) -> Option<()> {
        while text.first().is_some_and(|&byte| byte != 0) {
            let space = memchr::memchr(b' ', text)?;
            let (record, rest) = text.split_at_checked(number(&text[..space]).ok()?.try_into().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = memchr::memchr(b'=', pair)?;
            self.0.push((pair[..equals].into(), pair[equals + 1..].into()));
            text = rest;
        }
        Some(())
    }

    /// The last value counts, and an empty one takes back those before it.
    fn get(&self, key: &str) -> Option<&[u8]> {
        let last = self.0.iter().rfind(|(other, _)| other == key.as_bytes());
        last.map(|(_, value)| &value[..]).filter(|value| !value.is_empty())
    }

    fn are_sparse(&self) -> bool {
        self.0.iter().any(|(key, _)| key.starts_with(b"GNU.sparse."))
    }
}

/// Whether a stream that begins so is a tar archive.
pub(super) fn is_header(start: &[u8]) -> bool {
    let Some(block) = start.get(..BLOCK as usize) else { return false };
    // Some old programs summed the bytes as signed.
    let sum = |value: fn(u8) -> i64| {
        block.iter().enumerate().map(|(at, &byte)| if (148..156).contains(&at) { 32 } else { value(byte) }).sum::<i64>()
    };
    let sums = [sum(i64::from), sum(|byte| i64::from(byte as i8))];
    Header::from_byte_slice(block).cksum().is_ok_and(|stated| sums.contains(&stated.into()))
}

/// Hands each member to `take`. Returns whether the archive is plain: no pax record made a file sparse, held a
/// line break, or spoke for several members.
pub(super) fn read(stream: &mut dyn BufRead, mut take: impl FnMut(&[u8], Member) -> Result<()>) -> Result<bool> {
    ensure!(!stream.fill_buf().context(DAMAGED)?.is_empty(), "it is empty");
    let (mut global, mut is_plain) = (Records::default(), true);
    let (mut records, mut long_name, mut long_link) = (None, None, None);
    while let Some(header) = next_header(stream)? {
        let kind = header.entry_type().as_byte();
        if matches!(kind, b'x' | b'X' | b'g' | b'L' | b'K') {
            let text = extension(stream, &header)?;
            match kind {
                b'L' => long_name = Some(until_nul(&text).to_vec()),
                b'K' => long_link = Some(until_nul(&text).to_vec()),
                b'g' => global.add(&text).context("its pax header is damaged")?,
                _ => records.get_or_insert_with(|| global.clone()).add(&text).context("a pax header is damaged")?,
            }
            continue;
        }
        let own = records.take();
        let pax = own.as_ref().unwrap_or(&global);
        is_plain &= !pax.are_sparse()
            && !pax.0.iter().any(|(_, value)| value.contains(&b'\n'))
            && ["path", "linkpath", "size"].iter().all(|key| global.get(key).is_none());
        let name = pax.get("GNU.sparse.name").or(pax.get("path")).map(<[u8]>::to_vec);
        let name = name.or(long_name.take()).unwrap_or_else(|| name_in(&header));
        let link = pax.get("linkpath").map(<[u8]>::to_vec).or(long_link.take());
        let link = link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into_owned());
        let place = || format!("at its member {}", Bytes::from(&name[..]));
        let size = match kind {
            // No data follows these, whatever their size field holds.
            b'1' | b'5' | b'V' if pax.get("size").is_none() => 0,
            _ => pax.get("size").map_or_else(|| Ok(header.entry_size()?), number).with_context(place)?,
        };
        let old_map = (kind == b'S').then(|| old_sparse_map(stream, &header)).transpose().with_context(place)?;
        let mut data = stream.take(size);
        match kind {
            b'V' => {}
            b'5' | b'D' => take(&name, Member::Folder)?,
            b'0' | b'7' if name.ends_with(b"/") => take(&name, Member::Folder)?,
            b'1' => take(&name, Member::Copy(link))?,
            b'2' => take(&name, Member::Link(link))?,
            b'0' | b'7' | b'S' => {
                let map = old_map.map_or_else(|| pax_map(pax, &mut data), Ok);
                let mut content = map.and_then(|map| Filled::new(&mut data, map)).with_context(place)?;
                let executable = header.mode().with_context(place)? & 0o100 != 0;
                take(&name, Member::File { content: &mut content, executable })?
            }
            b'3' | b'4' | b'6' => bail!("{} is a device or a pipe", Bytes(name)),
            b'M' => bail!("{} is continued from another volume; join the volumes into one archive", Bytes(name)),
            _ => bail!("its member {} is of the unknown type `{}`", Bytes(name), kind.escape_ascii()),
        }
        let left = data.limit();
        skip(stream, left).and_then(|()| skip(stream, padding(size))).with_context(place)?;
    }
    ensure!(records.is_none() && long_name.is_none() && long_link.is_none(), "it ends before its last member");
    Ok(is_plain)
}

/// `None` at the end of the archive.
fn next_header(stream: &mut dyn BufRead) -> Result<Option<Header>> {
    let mut next_block = || {
        let mut block = Vec::with_capacity(BLOCK as usize);
        stream.take(BLOCK).read_to_end(&mut block).map(|_| block).context(DAMAGED)
    };
    let block = next_block()?;
    if block.iter().all(|&byte| byte == 0) {
        ensure!(!is_header(&next_block()?), "it is damaged: members follow a lone block of zeros");
        return Ok(None);
    }
    ensure!(is_header(&block), DAMAGED);
    Ok(Some(Header::from_byte_slice(&block).clone()))
}

fn extension(stream: &mut dyn BufRead, header: &Header) -> Result<Vec<u8>> {
    let size = header.entry_size()?;
    ensure!(size <= LARGEST_EXTENSION, "it has a header of {}", bytesize::ByteSize(size));
    let mut text = vec![0; size as usize];
    stream.read_exact(&mut text).context("it is cut short")?;
    skip(stream, padding(size)).map(|()| text)
}

/// The prefix counts whatever version follows the magic word.
fn name_in(header: &Header) -> Vec<u8> {
    let bytes = header.as_bytes();
    match until_nul(&bytes[345..500]) {
        prefix if &bytes[257..263] == b"ustar\0" && !prefix.is_empty() => {
            [prefix, until_nul(&bytes[..100])].join(&b'/')
        }
        _ => until_nul(&bytes[..100]).to_vec(),
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

fn number(text: &[u8]) -> Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).context("a number in its header is damaged")
}

fn padding(size: u64) -> u64 {
    (BLOCK - size % BLOCK) % BLOCK
}

fn skip(stream: &mut dyn BufRead, count: u64) -> Result<()> {
    ensure!(io::copy(&mut stream.take(count), &mut io::sink())? == count, "it is cut short");
    Ok(())
}

/// A file's size, and the offset and length of each part that is stored. The rest is zeros.
struct Map {
    size: u64,
    extents: Vec<[u64; 2]>,
}

fn old_sparse_map(stream: &mut dyn BufRead, header: &Header) -> Result<Map> {
    let header = header.as_gnu().context("it is sparse in a format that kiln does not read")?;
    let mut extents = Vec::new();
    let mut add = |parts: &[GnuSparseHeader]| {
        for part in parts.iter().filter(|part| !part.is_empty()) {
            extents.push([part.offset()?, part.length()?]);
        }
        ensure!(extents.len() <= MOST_EXTENTS, "it has too many holes");
        Ok(())
    };
    add(&header.sparse)?;
    let mut goes_on = header.is_extended();
    while goes_on {
        let mut more = GnuExtSparseHeader::new();
        stream.read_exact(more.as_mut_bytes())?;
        add(more.sparse())?;
        goes_on = more.is_extended();
    }
    Ok(Map { size: header.real_size()?, extents })
}

/// Version 0.0 has a record for each number, 0.1 one record for all, and 1.0 puts them before the data.
fn pax_map(pax: &Records, data: &mut io::Take<impl BufRead>) -> Result<Map> {
    if !pax.are_sparse() {
        ensure!(pax.get("SUN.holesdata").is_none(), "it is sparse in a format that kiln does not read");
        return Ok(Map { size: data.limit(), extents: vec![[0, data.limit()]] });
    }
    let numbers: Result<Vec<u64>> = match (pax.get("GNU.sparse.major"), pax.get("GNU.sparse.minor")) {
        (Some(b"1"), Some(b"0")) => {
            let stored = data.limit();
            let mut next = || {
                let mut line = Vec::new();
                data.take(32).read_until(b'\n', &mut line)?;
                number(line.trim_ascii_end())
            };
            let count = next()?;
            ensure!(count <= MOST_EXTENTS as u64, "it has too many holes");
            let numbers = (0..2 * count).map(|_| next()).collect();
            let read = stored - data.limit();
            skip(data, padding(read)).and(numbers)
        }
        (None | Some(b"0"), _) => match pax.get("GNU.sparse.map") {
            Some(list) => list.split(|&byte| byte == b',').map(number).collect(),
            None => {
                let is_part = |key: &[u8]| matches!(key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes");
                pax.0.iter().filter(|(key, _)| is_part(key)).map(|(_, value)| number(value)).collect()
            }
        },
        _ => bail!("it is sparse in a format that kiln does not read"),
    };
    let size = pax.get("GNU.sparse.realsize").or(pax.get("GNU.sparse.size")).unwrap_or_default();
    Ok(Map { size: number(size)?, extents: numbers?.as_chunks().0.to_vec() })
}

/// A file's content, with zeros in its holes.
struct Filled<'a, R> {
    data: &'a mut io::Take<R>,
    size: u64,
    /// The start and end of each extent that is yet to come, last first.
    ahead: Vec<[u64; 2]>,
    at: u64,
}

impl<'a, R> Filled<'a, R> {
    fn new(data: &'a mut io::Take<R>, Map { size, extents }: Map) -> Result<Self> {
        const WRONG: &str = "its list of holes does not fit its data";
        let (mut ahead, mut reached, mut stored) = (Vec::new(), 0, 0);
        for [start, length] in extents.into_iter().filter(|[_, length]| *length > 0) {
            reached = start.checked_add(length).filter(|&end| start >= reached && end <= size).context(WRONG)?;
            stored += length;
            ahead.push([start, reached]);
        }
        ensure!(stored == data.limit(), WRONG);
        ahead.reverse();
        Ok(Filled { data, size, ahead, at: 0 })
    }
}

impl<R: Read> Read for Filled<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.ahead.pop_if(|[_, end]| *end == self.at);
        let [start, end] = self.ahead.last().copied().unwrap_or([self.size; 2]);
        // Data that ends early is reported when the rest of the member is skipped.
        let count = match self.at < start {
            true => io::repeat(0).take(start - self.at).read(buffer)?,
            false => self.data.take(end - self.at).read(buffer)?,
        };
        self.at += count as u64;
        Ok(count)
    }
}
