//! What is done to a pool once it has been forged.

use std::io::Read;
use std::path::Path;

use rustix::io::Errno;

use super::Choices;
use super::specimen::{create_dataset, encrypt, receive, send, small_mount, store};
use crate::engine::{Budget, Origin, Seek};
use crate::format::inode::FileType;
use crate::sim::keys::try_secrets;
use crate::sim::model::{open_reader, secret};
use crate::sim::mount::{EMPTY_FILE, check, create};
use crate::sim::{Verdict, open_volume};
use crate::vfs::{Changes, Node, Rename, Vfs};
use crate::{
    Copier, DestroyOptions, Pool, Progress, Reader, ReceiveOptions, ScrubOptions, Selection, SendOptions,
    SnapshotSelector,
};

/// A forged file may be endless, so no more of one is read.
const READ_BYTES: u64 = 1 << 16;

/// Something to do with a pool, and with one of its datasets.
type Action = fn(&Pool, &str) -> Verdict<()>;

/// The kept inputs choose these by position, so a new one takes the place of a repeated one.
const ACTIONS: [Action; 32] = [
    |pool, _| check(pool),
    |pool, _| describe(pool),
    read_files,
    |pool, name| read_files(pool, &format!("{name}@1")),
    use_mount,
    use_volume,
    |pool, name| store(pool, name, "file", &[7; 9000]),
    remove_files,
    |pool, name| Ok(pool.diff(&format!("{name}@1").parse()?, &name.parse()?, |_| Ok(()))?),
    |pool, name| replicate(pool, name, None),
    |pool, name| replicate(pool, name, Some(format!("{name}@1"))),
    |pool, _| scrub(pool),
    |pool, name| Ok(pool.snapshot(&[format!("{name}@new").parse()?], true, &[])?),
    |pool, name| Ok(pool.rollback(&format!("{name}@1").parse()?, &WITH_DEPENDENTS)?),
    |pool, name| Ok(pool.destroy_dataset(&name.parse()?, &WITH_DEPENDENTS).map(drop)?),
    |pool, name| destroy_snapshot(pool, name, "1"),
    |pool, name| destroy_snapshot(pool, name, "2"),
    |pool, name| Ok(pool.promote(&name.parse()?)?),
    |pool, name| Ok(pool.rename(&name.parse()?, &"tank/renamed".parse()?, false)?),
    |pool, name| {
        Ok(pool.clone_snapshot(&format!("{name}@2").parse()?, &"tank/new".parse()?, &Default::default())?)
    },
    |pool, name| Ok(create_dataset(pool, &format!("{name}/child"), &["reservation=1M"])?),
    |pool, name| Ok(pool.set(&name.parse()?, &["refreservation=1M".parse()?, "copies=2".parse()?])?),
    recrypt,
    |pool, name| Ok(pool.abandon_recrypt(&name.parse()?)?),
    |pool, name| Ok(pool.abort_receive(&name.parse()?)?),
    |pool, _| Ok(pool.trim()?),
    |pool, _| Ok(pool.resilver(&Progress::default()).and_then(|_| pool.clear_errors())?),
    |pool, name| Ok(pool.restore_key(&name.parse()?, &pool.backup_key(&name.parse()?)?, None)?),
    |pool, name| Ok(pool.force_set(&name.parse()?, &["volsize=16K".parse()?])?),
    |pool, _| Ok(pool.set_size(Some(64 << 20))?),
    use_mount,
    use_mount,
];

const WITH_DEPENDENTS: DestroyOptions =
    DestroyOptions { recursive: true, dependents: true, dry_run: false, defer: false };

/// One or two actions. Doing few makes a run quick, and lets coverage tell which of them a forgery has reached.
pub(super) struct Exercise(Vec<Action>);

impl Exercise {
    pub(super) fn choose(choices: &mut Choices<'_>) -> Self {
        let [first, second] = [ACTIONS.len(), 2 * ACTIONS.len()].map(|bound| choices.below(bound));
        let second = second.checked_sub(ACTIONS.len());
        Self([first].into_iter().chain(second).map(|at| ACTIONS[at]).collect())
    }

    /// It goes on after an error, as a user would.
    pub(super) fn run(&self, pool: &Pool, dataset: &str) -> Verdict<()> {
        let _ = try_secrets(pool, &dataset.parse()?);
        self.0.iter().map(|action| action(pool, dataset)).fold(Ok(()), Result::and)
    }
}

/// Reads to a bounded depth and length, since a forged tree may be endless.
pub(in crate::sim) fn browse(reader: &Reader, path: &Path, depth: u32) {
    let _ = (reader.metadata(path), reader.read_link(path), reader.blocks(path, |_| Ok(())));
    let _ = reader.open(path).map(|file| file.take(READ_BYTES).read_to_end(&mut Vec::new()));
    let (progress, report) = (&Progress::default(), &mut |_| {});
    let mut copy = Copier { recursive: false, no_clobber: false, progress, report };
    let _ = reader.copy_to_stream(path, &mut vec![0; READ_BYTES as usize].as_mut_slice(), &mut copy);
    for entry in reader.read_dir(path).into_iter().flatten().flatten().filter(|_| depth > 0) {
        browse(reader, &path.join(entry.name), depth - 1);
    }
}

fn read_files(pool: &Pool, name: &str) -> Verdict<()> {
    browse(&open_reader(pool, &name.parse()?)?, Path::new("/"), 3);
    Ok(())
}

fn describe(pool: &Pool) -> Verdict<()> {
    let _ = (pool.status(), pool.history(), pool.health(), pool.members(), pool.bucket_status());
    let everything = Selection { depth: usize::MAX, datasets: true, snapshots: true, bookmarks: true };
    Ok(pool.list(&[pool.name().clone().into()], &everything, |entry| {
        entry.properties()?.iter().for_each(|property| drop(entry.get(property)));
        Ok(())
    })?)
}

fn scrub(pool: &Pool) -> Verdict<()> {
    pool.scrub(&ScrubOptions { decrypt: true }, &Progress::default()).or_else(|_| {
        // A dataset may be locked.
        pool.scrub(&ScrubOptions::default(), &Progress::default())
    })?;
    pool.health()?.damaged.iter().for_each(|damaged| drop(pool.damaged_files(damaged)));
    Ok(())
}

fn remove_files(pool: &Pool, name: &str) -> Verdict<()> {
    let mut writer = pool.write_to_remove(&name.parse()?)?;
    ["directory", "file", "shared", "symlink"].iter().for_each(|path| drop(writer.remove_all(path)));
    Ok(writer.commit()?)
}

fn destroy_snapshot(pool: &Pool, name: &str, short: &str) -> Verdict<()> {
    let options = DestroyOptions { recursive: false, ..WITH_DEPENDENTS };
    Ok(pool.destroy_snapshots(&name.parse()?, &[SnapshotSelector::One(short.into())], &options).map(drop)?)
}

fn replicate(pool: &Pool, name: &str, from: Option<String>) -> Verdict<()> {
    let from = from.map(|name| name.parse()).transpose()?;
    let target = if from.is_some() { name } else { "tank/replica" };
    let stream =
        send(pool, &format!("{name}@2"), &SendOptions { from, replicate: true, ..Default::default() })?;
    Ok(receive(pool, target, &ReceiveOptions { force: true, ..Default::default() }, &stream)?)
}

fn recrypt(pool: &Pool, name: &str) -> Verdict<()> {
    let (name, progress) = (name.parse()?, Progress::default());
    // The unfinished job may have a forged key slot, which the secret would be tried on.
    let is_cheap = |slot: &crate::KeySlot| slot.kdf_cost.is_none() && slot.pbkdf2_iterations.is_none();
    if pool.key_slots(&name).is_ok_and(|slots| !slots.iter().all(is_cheap)) {
        return Err("a key slot is costly".into());
    }
    pool.recrypt(&name, &encrypt()?, Some(&secret()), &progress)?;
    Ok(pool.erase_after_recrypt(&name, &progress).map(drop)?)
}

/// Reads and changes everything in a directory, as the kernel would ask for it.
fn use_directory(vfs: &Vfs, directory: Node, depth: u32) {
    let mut names = Vec::new();
    // The first two entries are `.` and `..`.
    let _ = vfs.list(directory, 2, false, |_, name, _| {
        names.push(name.to_vec());
        true
    });
    let copy = vfs.create(directory, Some(b"copy"), &EMPTY_FILE);
    for name in names {
        let Ok(stat) = vfs.lookup(directory, &name) else { continue };
        let (node, is_directory) = (stat.node, stat.inode.file_type == FileType::Directory);
        let _ = (vfs.xattr_names(node, true), vfs.xattr(node, b"user.note"));
        match stat.inode.file_type {
            FileType::Directory if depth > 0 => use_directory(vfs, node, depth - 1),
            FileType::Symlink => drop(vfs.read_link(node)),
            FileType::File => {
                let _ = vfs.read(node, 0, READ_BYTES, |_| {});
                let _ = (vfs.seek(node, 0, Seek::Hole), vfs.seek(node, 5000, Seek::Data));
                let _ = copy.as_ref().map(|copy| vfs.share((node, 0), (copy.node, 0), 8192));
                let _ =
                    (vfs.write(node, 4000, &[1; 200], Origin::Program, None), vfs.zero(node, 0, 5000, true));
                let _ = vfs.set_attributes(node, &Changes { size: Some(4100), ..Default::default() });
                let _ = vfs.link(node, Node::ROOT, b"another");
            }
            _ => {}
        }
        let _ = vfs.rename((directory, &name), (Node::ROOT, b"moved"), Rename::Replace, None);
        let _ = vfs.remove(Node::ROOT, b"moved", is_directory);
        vfs.forget(node, 1);
    }
}

fn use_mount(pool: &Pool, name: &str) -> Verdict<()> {
    let vfs = small_mount(pool, name)?;
    use_directory(&vfs, Node::ROOT, 2);
    create(&vfs, "last")?;
    Ok(vfs.handle.sync().and_then(|()| vfs.close())?)
}

fn use_volume(pool: &Pool, name: &str) -> Verdict<()> {
    pool.engine.serve_within(Budget(128 << 10));
    let volume = open_volume(pool, name)?;
    let _ = (volume.read(0, READ_BYTES, |_| {}), volume.extents(0, READ_BYTES, 8));
    let _ = (volume.write(4000, &[1; 5000]), volume.zero(6000, 9000, Errno::INVAL));
    Ok(volume.flush().and_then(|()| volume.handle.close())?)
}
