//! Downloads a file from the first mirror that has the right bytes.

use super::{Fetcher, Pin, archive, http};
use crate::disk;
use crate::model::plan::Download;
use anyhow::{Result, anyhow, bail};
use bytesize::ByteSize;
use sha2::{Digest, Sha256};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The pauses before a second and a third try.
const PAUSES: [Duration; 2] = [Duration::from_millis(300), Duration::from_millis(1200)];

impl Fetcher<'_> {
    /// Fills the empty folder `target`, and returns the download's hash.
    pub fn download(&self, download: &Download, pinned: Option<&Pin>, target: &Path) -> Result<Pin> {
        let file = self.scratch.join("download");
        let expected = download.sha256.clone().or_else(|| pinned.map(Pin::to_string));
        let mut complaints = Vec::new();
        for address in download.urls.iter().map(|url| self.address(url)) {
            let complaint = match (self.receive_with_retries(&address, &file), &expected) {
                (Ok(hash), Some(expected)) if hash != *expected => {
                    let fix = if download.sha256.is_some() { "correct `sha256`" } else { "run `kiln update`" };
                    format!("its SHA-256 is {hash}, not {expected}; if the file was meant to change, {fix}")
                }
                (Ok(hash), _) => {
                    archive::place(&file, &file_name(&download.urls[0]), download, target, &|| self.runner.check())?;
                    return disk::remove(&file).map(|()| Pin::Fixed(hash));
                }
                (Err(error), _) => {
                    self.runner.check()?;
                    format!("{error:#}")
                }
            };
            complaints.push(format!("{address}: {complaint}"));
        }
        bail!("cannot download {}", complaints.join("\n  nor "))
    }

    fn receive_with_retries(&self, address: &str, file: &Path) -> Result<String> {
        self.may_reach(address)?;
        for pause in PAUSES {
            match self.receive(address, file) {
                Err(error) if http::is_transient(&error) => {
                    self.runner.log.say(&format!("{address}: {error:#}; trying again"))?
                }
                outcome => return outcome,
            }
            std::thread::sleep(pause);
        }
        self.receive(address, file)
    }

    fn receive(&self, address: &str, path: &Path) -> Result<String> {
        let (mut file, mut hasher, mut received) = (fs_err::File::create(path)?, Sha256::new(), 0);
        let mut take = |chunk: &[u8], length: Option<u64>| {
            hasher.update(chunk);
            file.write_all(chunk)?;
            received += chunk.len() as u64;
            if !chunk.is_empty() {
                self.runner.log.show(&format!(
                    "downloaded {}{}",
                    ByteSize(received),
                    length.map_or(String::new(), |length| format!(" of {}", ByteSize(length)))
                ));
            }
            self.runner.check()
        };
        if super::is_local(address) {
            disk::stream(fs_err::File::open(source_path(address)?)?, u64::MAX, |chunk| take(chunk, None))?;
        } else {
            http::get(address, take)?;
        }
        Ok(hex::encode(hasher.finalize()))
    }
}

/// The file that a local address names.
pub(super) fn source_path(address: &str) -> Result<PathBuf> {
    let path = url::Url::parse(address).map_or(Ok(address.into()), |url| url.to_file_path());
    path.map_err(|()| anyhow!("write it as file:///absolute/path"))
}

/// The last part of a URL's path.
pub(super) fn file_name(url: &str) -> String {
    let path = url::Url::parse(url).map_or_else(|_| url.to_owned(), |url| url.path().to_owned());
    let last = percent_encoding::percent_decode_str(path.rsplit('/').next().unwrap_or_default())
        .decode_utf8_lossy()
        .replace(['/', '\0'], "_");
    if matches!(last.as_str(), "" | "." | "..") { "download".to_owned() } else { last }
}
