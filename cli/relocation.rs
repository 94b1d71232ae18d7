//! Finding an imported pool's members again after a reboot, when disks may have other names.

use std::collections::BTreeSet;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use cenote_store::{MemberState, Pool};

use crate::context::parse_pool_name;
use crate::failure::Result;
use crate::{discovery, registry};

fn is_whole(files: &[PathBuf]) -> bool {
    !files.is_empty()
        && Pool::examine(files)
            .is_ok_and(|it| it.spare.is_some() && it.in_state(MemberState::Missing).next().is_none())
}

/// The block devices in the directories of these paths. A file there could be an old copy of a member, so none is taken unasked.
fn devices_beside<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    let directories: BTreeSet<_> = paths.filter_map(|path| path.parent()).collect();
    let entries = directories.into_iter().flat_map(|directory| directory.read_dir()).flatten().flatten();
    let is_device = |path: &PathBuf| path.metadata().is_ok_and(|file| file.file_type().is_block_device());
    entries.map(|entry| entry.path()).filter(is_device).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Records where an imported pool's members are now, and says whether all were found. Only the guid identifies
/// them, so a stranger's pool of the same name is never taken.
pub fn find_members(name: &str, directories: &[PathBuf]) -> Result<bool> {
    let recorded = registry::find(parse_pool_name(name)?.as_str())?;
    if recorded.first().is_none_or(Pool::is_link) {
        return Ok(true);
    }
    let labels: Vec<_> =
        recorded.iter().filter_map(|path| Some((path, Pool::identify(path).ok()?))).collect();
    let by_name = || labels.iter().find(|(_, label)| label.name == name).map(|(_, label)| label.pool);
    let noted = registry::guid(name);
    let Some(guid) = noted.or_else(by_name) else { return Ok(false) };
    let mut files: Vec<_> =
        labels.iter().filter(|(_, label)| label.pool == guid).map(|(path, _)| (*path).clone()).collect();
    let absent: Vec<_> = recorded.iter().filter(|path| !files.contains(path)).cloned().collect();
    let mut has_moved = false;
    if !is_whole(&files) {
        let places = [devices_beside(absent.iter()), directories.into()].concat();
        let found = discovery::search(&places)?.into_iter().filter(|pool| pool.guid == guid);
        for file in found.flat_map(|pool| pool.files) {
            if !files.iter().any(|known| registry::is_same(known, &file)) {
                files.push(registry::stable(&file)?);
                has_moved = true;
            }
        }
    }
    if has_moved {
        // Two copies of one member are refused here, since only the user can tell which is meant.
        Pool::examine(&files)?;
    }
    let is_whole = is_whole(&files);
    if has_moved || noted.is_none() {
        files.extend(absent.into_iter().filter(|_| !is_whole));
        registry::relocate(name, &files, Some(guid))?;
    }
    Ok(is_whole)
}
