//! Reads `ld.so.cache`, the table in which glibc's loader finds a library by its name.
//!
//! After a 48-byte header come entries of 24 bytes: flags, then the offsets of a name and of a path, which count from
//! the header. Before glibc 2.32 a table in an older format stands in front of all this.

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
const ENTRY: usize = 24;

/// The flags of a library for this machine's own architecture.
const NATIVE: usize = if cfg!(target_arch = "x86_64") { 0x0303 } else { 0x0A03 };

pub(super) struct LibraryCache(Vec<u8>);

impl LibraryCache {
    pub(super) const PATH: &str = "/etc/ld.so.cache";

    /// A file in no known format has no entries.
    pub(super) fn new(mut file: Vec<u8>) -> LibraryCache {
        file.drain(..memchr::memmem::find(&file, MAGIC).unwrap_or(file.len()));
        LibraryCache(file)
    }

    fn word(&self, at: usize) -> Option<usize> {
        Some(u32::from_ne_bytes(*self.0.get(at..)?.first_chunk()?) as usize)
    }

    /// The text whose offset is the word `at`, up to the end of the file.
    fn text(&self, at: usize) -> Option<&[u8]> {
        self.0.get(self.word(at)?..)
    }

    /// In the order in which the loader tries them.
    pub(super) fn paths(&self, name: &[u8]) -> impl Iterator<Item = &[u8]> {
        let count = self.word(MAGIC.len()).unwrap_or(0).min(self.0.len() / ENTRY);
        (0..count).map(|index| HEADER + index * ENTRY).filter_map(move |entry| {
            let is_named = self.text(entry + 4)?.strip_prefix(name)?.starts_with(&[0]);
            self.text(entry + 8)
                .filter(|_| is_named && self.word(entry) == Some(NATIVE))?
                .split(|&byte| byte == 0)
                .next()
        })
    }
}

#[test]
fn the_c_library_is_found_and_a_cut_file_is_read_as_far_as_it_goes() {
    let file = std::fs::read(LibraryCache::PATH).unwrap();
    let cache = LibraryCache::new(file.clone());
    assert!(cache.paths(b"libc.so.6").next().unwrap().ends_with(b"/libc.so.6"));
    assert_eq!(cache.paths(b"libc.so").count(), 0);
    for length in (0..file.len()).step_by(997) {
        assert!(LibraryCache::new(file[..length].to_vec()).paths(b"libc.so.6").count() <= 1);
    }
}
