//! The short steps of mounts, writers and the server's own threads.

use std::io::Write;

use super::history::Owner;
use super::stage::{Shortage, Stage, trace};
use crate::engine::Origin;
use crate::sim::Verdict;
use crate::sim::mount::{Seen, create, read_files, with_file};
use crate::sim::rig::{RECORD, noise};
use crate::vfs::{Changes, Node, Vfs};
use crate::{Error, Result, Writer};

const MOUNT_FILES: usize = 3;

/// Replaces a file's contents, in place or by making it anew.
fn rewrite(writer: &mut Writer, name: &str, bytes: &[u8], is_in_place: bool) -> Result<()> {
    let exists = writer.metadata(name).is_ok();
    let mut file = if is_in_place && exists { writer.open(name)? } else { writer.create(name)? };
    let written = file.write_all(bytes).and_then(|()| file.flush());
    written.map_err(|error| error.downcast().unwrap_or_else(Error::host))?;
    file.set_len(bytes.len() as u64)
}

impl Stage {
    /// Lets one actor take one step.
    pub(super) fn step(&mut self) -> Verdict<()> {
        let (at, rig) = (self.rng.usize(..self.datasets.len()), self.rig.clone());
        match self.rng.u32(..40) {
            0..5 => self.step_writer(at)?,
            5 => rig.pool.engine.write_back(),
            6 => {
                let committed = rig.pool.engine.commit_all();
                trace(format_args!("commit all: {committed:?}"));
                self.unless_host_is_full(committed)?;
            }
            7..10 if self.shortage == Shortage::Host => {
                let spare = self.rng.bool().then(|| self.rng.u64(..3) * self.rng.u64(..12));
                trace(format_args!("the host has {spare:?} units left"));
                rig.fill_host(spare);
            }
            _ if self.datasets[at].vfs.is_none() => {
                trace(format_args!("mount {at}"));
                self.mount(at)?;
            }
            10 => self.unmount(at)?,
            11..19 => self.sync(at).map(drop)?,
            19 | 20 if self.shortage == Shortage::Pool => self.fill(at)?,
            _ => self.change_file(at)?,
        }
        self.compare_mounts()?;
        self.crash_in_the_past()
    }

    pub(super) fn vfs(&self, at: usize) -> &Vfs {
        self.datasets[at].vfs.as_ref().expect("it is mounted")
    }

    /// False if a full host has refused it.
    pub(super) fn sync(&mut self, at: usize) -> Verdict<bool> {
        let synced = self.vfs(at).handle.sync();
        trace(format_args!("fsync {at}: {synced:?}"));
        let is_durable = self.unless_host_is_full(synced)?.is_some();
        if is_durable {
            self.settle(at, Owner::Mount)?;
        }
        Ok(is_durable)
    }

    pub(super) fn unmount(&mut self, at: usize) -> Verdict<()> {
        // A writer would keep the changes that the mount could not commit in memory, out of the model's sight.
        self.datasets[at].writer.take_if(|_| self.shortage == Shortage::Host);
        if self.shortage == Shortage::Host
            && self.rig.pool.store.users.of(self.vfs(at).handle.head.id).len() > 1
        {
            return Ok(());
        }
        self.compare_mounts()?;
        let closed = self.datasets[at].vfs.take().map_or(Ok(()), |vfs| vfs.close());
        trace(format_args!("unmount {at}: {closed:?}"));
        match self.unless_host_is_full(closed)? {
            Some(()) => self.settle(at, Owner::Mount),
            None => self.accept_loss(at, &read_files(&self.rig.pool, self.datasets[at].name.as_str())?),
        }
    }

    /// Adds the state that a change through a mount has led to.
    fn record(&mut self, at: usize, change: impl FnOnce(&mut Seen)) {
        let history = &mut self.datasets[at].history;
        let mut files = history.newest(Owner::Mount).clone();
        change(&mut files);
        history[Owner::Mount].push(files);
    }

    fn length_of(&self, at: usize, name: &str) -> Option<usize> {
        self.datasets[at].history.newest(Owner::Mount).get(name).map(Vec::len)
    }

    /// Writes to a file, which it first makes if need be. False if there is no room.
    pub(super) fn write(&mut self, at: usize, name: &str, offset: usize, length: usize) -> Verdict<bool> {
        trace(format_args!("write {length} bytes at {offset} of {name} in {at}"));
        if self.length_of(at, name).is_none() {
            let created = create(self.vfs(at), name).map(|node| self.vfs(at).forget(node, 1));
            let Some(()) = self.unless_full(created)? else { return Ok(false) };
            self.record(at, |files| drop(files.insert(name.into(), Vec::new())));
        }
        let (bytes, vfs) = (noise(&mut self.rng, length), self.vfs(at));
        let written =
            with_file(vfs, name, |node| vfs.write(node, offset as u64, &bytes, Origin::Program, None));
        let Some(()) = self.unless_full(written)? else { return Ok(false) };
        self.record(at, |files| {
            let file = files.entry(name.into()).or_default();
            file.resize(file.len().max(offset + length), 0);
            file[offset..][..length].copy_from_slice(&bytes);
        });
        Ok(true)
    }

    /// Appends to a file until not even one record fits.
    fn fill(&mut self, at: usize) -> Verdict<()> {
        let name = Owner::Mount.name(self.rng.usize(..MOUNT_FILES));
        for records in [32, 6, 1] {
            while self.write(at, &name, self.length_of(at, &name).unwrap_or(0), records * RECORD)? {}
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, at: usize, name: &str) -> Verdict<()> {
        trace(format_args!("remove {name} in {at}"));
        let removed = self.vfs(at).remove(Node::ROOT, name.as_bytes(), false);
        if self.unless_host_is_full(removed)?.is_some() {
            self.record(at, |files| drop(files.remove(name)));
        }
        Ok(())
    }

    fn change_file(&mut self, at: usize) -> Verdict<()> {
        let name = Owner::Mount.name(self.rng.usize(..MOUNT_FILES));
        let (offset, length) = (self.rng.usize(..6 * RECORD), self.rng.usize(1..4 * RECORD));
        match (self.rng.u32(..8), self.length_of(at, &name)) {
            (0, Some(_)) => self.remove(at, &name),
            (1, Some(_)) => {
                trace(format_args!("truncate {name} in {at} to {offset}"));
                let (vfs, new) = (self.vfs(at), Changes { size: Some(offset as u64), ..Default::default() });
                let resized = with_file(vfs, &name, |node| vfs.set_attributes(node, &new));
                if self.unless_full(resized)?.is_some() {
                    self.record(at, |files| files.entry(name).or_default().resize(offset, 0));
                }
                Ok(())
            }
            _ => self.write(at, &name, offset, length).map(drop),
        }
    }

    /// A writer changes two files and stops. When its turn comes again, it commits or dies.
    fn step_writer(&mut self, at: usize) -> Verdict<()> {
        let Some((writer, files)) = self.datasets[at].writer.take() else { return self.start_writer(at) };
        if self.rng.u32(..3) == 0 {
            trace(format_args!("the writer of {at} dies"));
            self.count("writer dies");
            return Ok(());
        }
        self.datasets[at].history[Owner::Writer].push(files);
        let committed = writer.commit();
        trace(format_args!("the writer of {at} commits: {committed:?}"));
        if self.unless_cut_short(committed)?.is_some() {
            self.count("writer commits");
            self.settle(at, Owner::Writer)?;
        }
        Ok(())
    }

    /// As [`Self::unless_full`], for a client, which also ends if a full host has cost its dataset changes.
    pub(super) fn unless_cut_short<T>(&mut self, outcome: Result<T>) -> Verdict<Option<T>> {
        match outcome {
            Err(Error::Aborted) if self.shortage == Shortage::Host => Ok(None),
            outcome => self.unless_full(outcome),
        }
    }

    fn start_writer(&mut self, at: usize) -> Verdict<()> {
        trace(format_args!("a writer of {at} starts"));
        let opened = self.rig.pool.write(&self.datasets[at].name);
        let Some(mut writer) = self.unless_host_is_full(opened)? else { return Ok(()) };
        let mut files = Seen::new();
        for name in [0, 1].map(|number| Owner::Writer.name(number)) {
            let length = self.rng.usize(..5 * RECORD);
            let bytes = noise(&mut self.rng, length);
            let written = rewrite(&mut writer, &name, &bytes, self.rng.bool());
            let Some(()) = self.unless_cut_short(written)? else { return Ok(()) };
            files.insert(name, bytes);
        }
        self.datasets[at].writer = Some((writer, files));
        Ok(())
    }
}
