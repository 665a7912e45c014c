//! Who may enter the folders that hold copies of a user's files: that user, unless a group has prepared the place.
//!
//! One folder at the top is the gate, so the modes of all that lies below it do not matter.

use rustix::fs::XattrFlags;
use std::fs::{DirBuilder, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

const SETGID: u32 = 0o2000;
const GROUP_WRITES: u32 = 0o020;
const ALL_WRITE: u32 = 0o002;
const DEFAULT_ACL: &str = "system.posix_acl_default";

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Audience {
    Owner,
    Group,
    Everyone,
    /// Someone has written an ACL, and that decides.
    Listed,
}

fn audience(folder: &Path, metadata: &Metadata) -> Audience {
    let has = |name| rustix::fs::getxattr(folder, name, &mut [0u8; 0][..]).is_ok_and(|size| size > 0);
    match metadata.mode() {
        _ if has(DEFAULT_ACL) => Audience::Listed,
        mode if mode & ALL_WRITE != 0 => Audience::Everyone,
        mode if mode & (GROUP_WRITES | SETGID) != 0 => Audience::Group,
        _ => Audience::Owner,
    }
}

/// Makes a cache's folder, and those above it. It is shared only where its parent hands sharing down.
pub fn create_cache_folder(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let parent = folder.parent().unwrap_or(&folder);
    fs_err::create_dir_all(parent)?;
    let above = fs_err::metadata(parent)?;
    let audience = match audience(parent, &above) {
        Audience::Listed => Audience::Listed,
        _ if above.mode() & SETGID != 0 => Audience::Group,
        _ => Audience::Owner,
    };
    create(&folder, audience, &above)
}

/// Makes a folder for those whom its parent is meant for.
pub(super) fn create_within(parent: &Path, folder: &Path) -> io::Result<()> {
    let above = fs_err::metadata(parent)?;
    create(folder, audience(parent, &above), &above)
}

fn create(folder: &Path, audience: Audience, above: &Metadata) -> io::Result<()> {
    let mode = match audience {
        Audience::Owner => 0o700,
        Audience::Group => SETGID | 0o700 | (above.mode() & 0o070),
        Audience::Everyone | Audience::Listed => 0o777,
    };
    match DirBuilder::new().mode(mode).create(folder) {
        // Another kiln was quicker.
        Err(_) if folder.is_dir() => return Ok(()),
        outcome => outcome.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", folder.display())))?,
    }
    // Some file systems have no groups, modes or ACLs. There the callers' umasks decide.
    if matches!(audience, Audience::Group | Audience::Everyone) {
        let _ = std::os::unix::fs::chown(folder, None, Some(above.gid()));
        let _ = std::fs::set_permissions(folder, Permissions::from_mode(mode));
        let _ = rustix::fs::setxattr(folder, DEFAULT_ACL, &acl(mode), XattrFlags::empty());
    }
    Ok(())
}

/// A default ACL that gives `mode` to all that is made below, also by git and whatever the umask.
fn acl(mode: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    let entry = |(tag, bits): (u16, u32)| {
        [&tag.to_le_bytes()[..], &(bits as u16 & 7).to_le_bytes(), &u32::MAX.to_le_bytes()].concat()
    };
    let (owner, group, others) = ((0x01, mode >> 6), (0x04, mode >> 3), (0x20, mode));
    VERSION.to_le_bytes().into_iter().chain([owner, group, others].into_iter().flat_map(entry)).collect()
}

/// Shuts out of a folder of the caller's all whom neither it nor its parent is meant for. It lets nobody new in.
pub fn restrict(folder: &Path) {
    let is_open = |own: &Metadata| own.mode() & 0o077 != 0 && own.uid() == rustix::process::geteuid().as_raw();
    let Some(own) = folder.metadata().ok().filter(is_open) else { return };
    let Some((parent, Ok(above))) = folder.parent().map(|parent| (parent, parent.metadata())) else { return };
    let shut_out = match (audience(folder, &own), audience(parent, &above)) {
        (Audience::Owner, Audience::Owner) => 0o077,
        // Where the two have different groups, members of the parent's get in only as others.
        (inner, outer) if inner <= Audience::Group && outer <= Audience::Group && own.gid() == above.gid() => 0o007,
        _ => 0,
    };
    if own.mode() & shut_out != 0 {
        // A cache that cannot be written still serves hits.
        let _ = std::fs::set_permissions(folder, Permissions::from_mode(own.mode() & 0o7777 & !shut_out));
    }
}
