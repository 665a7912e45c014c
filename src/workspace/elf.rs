//! Reads what an ELF file asks of the dynamic loader, touching only its headers.

use goblin::container::Ctx;
use goblin::elf::{Dynamic, Elf, ProgramHeader, dynamic, program_header};

pub const MAGIC: &[u8] = b"\x7fELF";

#[derive(Debug, Default)]
pub struct Linkage {
    pub machine: u16,
    pub interpreter: Option<Vec<u8>>,
    pub needed: Vec<String>,
    /// The entries of RPATH and RUNPATH.
    pub search_paths: Vec<String>,
    /// They are an RPATH, which unlike a RUNPATH also serves the libraries that the file loads.
    pub has_old_rpath: bool,
    /// A program that loads itself.
    pub is_static_pie: bool,
}

/// `None` unless `bytes` is an ELF file.
pub fn linkage(bytes: &[u8]) -> Option<Linkage> {
    let header = Elf::parse_header(bytes).ok()?;
    let context = Ctx::new(header.container().ok()?, header.endianness().ok()?);
    let segments = ProgramHeader::parse(bytes, header.e_phoff as usize, header.e_phnum.into(), context).ok()?;
    let text_at = |offset: usize| Some(std::ffi::CStr::from_bytes_until_nul(bytes.get(offset..)?).ok()?.to_bytes());
    let interpreter = segments.iter().find(|segment| segment.p_type == program_header::PT_INTERP);
    let interpreter = interpreter.and_then(|segment| text_at(segment.p_offset as usize)).map(<[u8]>::to_vec);
    let mut linkage = Linkage { machine: header.e_machine, interpreter, ..Linkage::default() };
    let Ok(Some(section)) = Dynamic::parse(bytes, &segments, context) else { return Some(linkage) };
    let has = |tag| section.dyns.iter().any(|entry| entry.d_tag == tag);
    linkage.has_old_rpath = has(dynamic::DT_RPATH) && !has(dynamic::DT_RUNPATH);
    linkage.is_static_pie = section.info.flags_1 & dynamic::DF_1_PIE != 0 && linkage.interpreter.is_none();
    for entry in &section.dyns {
        let text = || {
            section
                .info
                .strtab
                .checked_add(entry.d_val as usize)
                .and_then(text_at)
                .map(String::from_utf8_lossy)
                .unwrap_or_default()
        };
        match entry.d_tag {
            dynamic::DT_NEEDED => linkage.needed.push(text().into_owned()),
            dynamic::DT_RPATH | dynamic::DT_RUNPATH => {
                linkage.search_paths.extend(text().split(':').filter(|path| !path.is_empty()).map(str::to_owned))
            }
            _ => {}
        }
    }
    Some(linkage)
}

/// `None` unless `path` is a readable ELF file.
pub fn linkage_of(path: &std::path::Path) -> Option<Linkage> {
    let (file, mut start) = (std::fs::File::open(path).ok()?, [0; MAGIC.len()]);
    std::io::Read::read_exact(&mut &file, &mut start).ok().filter(|()| start == MAGIC)?;
    linkage(&crate::disk::map(&file).ok()?)
}

/// What follows `$ORIGIN` in a search path that starts with it.
pub fn after_origin(search_path: &str) -> Option<&str> {
    search_path.strip_prefix("$ORIGIN").or_else(|| search_path.strip_prefix("${ORIGIN}"))
}

/// The symbol versions that a file needs, such as `GLIBC_2.34`.
pub fn needed_versions(bytes: &[u8]) -> Vec<String> {
    let Ok(elf) = Elf::parse(bytes) else { return Vec::new() };
    let mut versions = Vec::new();
    for library in elf.verneed.iter().flatten() {
        versions.extend(library.iter().filter_map(|version| elf.dynstrtab.get_at(version.vna_name)).map(str::to_owned));
    }
    versions
}
