//! Unpacks tar and zip archives, and lets nothing in them land outside the target.

use crate::disk;
use crate::model::plan::Download;
use crate::model::{Bytes, Set};
use anyhow::{Context, Result, anyhow, bail};
use std::io::{BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const ARCHIVE_ENDINGS: &[&str] =
    &[".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz", ".tar.zst", ".tzst", ".zip"];
/// Zip files that are used as they are.
const PACKAGE_ENDINGS: &[&str] = &[".whl", ".jar", ".war", ".aar", ".egg", ".nupkg"];

/// Unpacks `file` into `target` if it is an archive, and moves it there if it is not.
pub(super) fn place(
    file: &Path,
    name: &str,
    download: &Download,
    target: &Path,
    check: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| name.to_ascii_lowercase().ends_with(ending));
    let mut unpacker = Unpacker { target, strip: download.strip, links: Set::default(), placed: 0, check };
    let is_wanted_whole = download.file.is_some() || (ends_with(PACKAGE_ENDINGS) && download.strip == 0);
    let unpacked = match head(fs_err::File::open(file)?) {
        _ if is_wanted_whole => None,
        start if start.starts_with(b"PK") => Some(unpacker.zip(file)),
        _ if infer::archive::is_tar(&head(decompressed(file)?)) || ends_with(ARCHIVE_ENDINGS) => {
            Some(unpacker.tar(file))
        }
        _ if download.strip > 0 => bail!("`strip` is set, but {name} is not a tar or zip archive"),
        _ => None,
    };
    let Some(unpacked) = unpacked else {
        let path = target.join(download.file.as_deref().unwrap_or(name));
        return Ok(disk::with_parents(&path, || fs_err::rename(file, &path))?);
    };
    unpacked.with_context(|| format!("cannot unpack {name}"))?;
    if unpacker.placed == 0 && download.strip > 0 {
        bail!("nothing is left of {name} without {} leading folders; lower `strip`", download.strip);
    }
    Ok(())
}

fn head(reader: impl Read) -> Vec<u8> {
    let mut head = Vec::new();
    // A damaged stream is reported when it is unpacked.
    let _ = reader.take(512).read_to_end(&mut head);
    head
}

fn decompressed(path: &Path) -> Result<Box<dyn Read>> {
    let file = BufReader::with_capacity(disk::CHUNK, fs_err::File::open(path)?);
    Ok(match head(fs_err::File::open(path)?) {
        start if infer::archive::is_gz(&start) => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        start if infer::archive::is_xz(&start) => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(file)),
        start if infer::archive::is_bz2(&start) => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        start if infer::archive::is_zst(&start) => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    })
}

enum Member<'a> {
    Folder,
    File {
        content: &'a mut dyn Read,
        executable: bool,
    },
    Link(Vec<u8>),
    /// Another name for an earlier file.
    Copy(Vec<u8>),
}

struct Unpacker<'a> {
    target: &'a Path,
    strip: usize,
    links: Set<Bytes>,
    placed: usize,
    check: &'a dyn Fn() -> Result<()>,
}

impl Unpacker<'_> {
    fn tar(&mut self, file: &Path) -> Result<()> {
        let mut archive = tar::Archive::new(BufReader::with_capacity(disk::CHUNK, decompressed(file)?));
        for entry in archive.entries()? {
            let mut entry = entry.map_err(|error| {
                anyhow!(
                    "it is damaged, or no archive at all ({})",
                    error.to_string().escape_debug().take(80).collect::<String>()
                )
            })?;
            let (name, link) =
                (entry.path_bytes().into_owned(), entry.link_name_bytes().unwrap_or_default().into_owned());
            let (kind, executable) = (entry.header().entry_type(), entry.header().mode().unwrap_or(0) & 0o100 != 0);
            let member = match kind {
                _ if kind.is_pax_global_extensions() => continue,
                _ if kind.is_dir() || (kind.is_file() && name.ends_with(b"/")) => Member::Folder,
                _ if kind.is_symlink() => Member::Link(link),
                _ if kind.is_hard_link() => Member::Copy(link),
                _ if kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse() => {
                    Member::File { content: &mut entry, executable }
                }
                _ => bail!("{} is a device or a pipe", Bytes(name)),
            };
            self.add(&name, member)?;
        }
        // The checksum of the compressed stream comes after the archive's end.
        Ok(std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).map(drop)?)
    }

    fn zip(&mut self, file: &Path) -> Result<()> {
        let mut archive = zip::ZipArchive::new(BufReader::new(fs_err::File::open(file)?))?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            let name = str::from_utf8(entry.name_raw())
                .map_or_else(|_| entry.name().map(|name| name.into_owned()), |name| Ok(name.to_owned()))?
                .replace('\\', "/");
            let member = if name.ends_with('/') {
                Member::Folder
            } else if entry.is_symlink() {
                let mut target = Vec::new();
                entry.by_ref().take(4096).read_to_end(&mut target)?;
                Member::Link(target)
            } else {
                Member::File {
                    executable: entry.unix_mode().is_some_and(|mode| mode & 0o100 != 0),
                    content: &mut entry,
                }
            };
            self.add(name.as_bytes(), member)?;
        }
        Ok(())
    }

    /// A member's path in the target; `None` if `strip` leaves nothing of it.
    fn destination(&self, name: &[u8]) -> Result<Option<Bytes>> {
        let parts: Vec<&[u8]> = name.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
        if name.starts_with(b"/") || parts.contains(&&b".."[..]) {
            bail!("its member {} would land outside the result", Bytes::from(name));
        }
        let path = Bytes(parts.get(self.strip..).unwrap_or_default().join(&b'/'));
        if let Some(link) = Bytes::folders_above(&path).find(|folder| self.links.contains(*folder)) {
            bail!("its member {} would be written through the link {}", Bytes::from(name), Bytes::from(link));
        }
        Ok((!path.is_empty()).then_some(path))
    }

    fn add(&mut self, name: &[u8], member: Member) -> Result<()> {
        (self.check)()?;
        let Some(within) = self.destination(name)? else { return Ok(()) };
        let path = within.under(self.target);
        self.placed += 1;
        if self.links.remove(&within) {
            disk::remove(&path)?;
        }
        let create = |mode| {
            let open = || std::fs::File::options().write(true).create_new(true).mode(mode).open(&path);
            match disk::with_parents(&path, open) {
                // A later member replaces an earlier one.
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                    std::fs::remove_file(&path).and_then(|()| open())
                }
                file => file,
            }
        };
        let written = match member {
            Member::Folder => std::fs::create_dir_all(&path),
            Member::File { content, executable } => create(if executable { 0o755 } else { 0o644 }).and_then(|file| {
                let mut file = std::io::BufWriter::with_capacity(64 << 10, file);
                std::io::copy(content, &mut file).and_then(|_| std::io::Write::flush(&mut file))
            }),
            Member::Link(target) => {
                disk::remove(&path)?;
                self.links.insert(within);
                disk::with_parents(&path, || std::os::unix::fs::symlink(Bytes::from(&target[..]).as_path(), &path))
            }
            Member::Copy(original) => match self.destination(&original)? {
                Some(original) if self.links.contains(&original) => {
                    let target = Bytes::from(fs_err::read_link(original.under(self.target))?.as_path());
                    return self.add(name, Member::Link(target.0));
                }
                Some(original) if original == within => Ok(()),
                Some(original) => {
                    create(0o644).and_then(|_| std::fs::copy(original.under(self.target), &path)).map(drop)
                }
                None => bail!("its member {} is a hard link to a file that `strip` drops", Bytes::from(name)),
            },
        };
        written.with_context(|| format!("at its member {}", Bytes::from(name)))
    }
}
