//! Making each change to a pool where its writer is: in this process, or in the pool's server.
//!
//! A public method prepares what needs a secret or a host file, and names the rest as an [`Operation`].
//! A server runs it by the same code as a process that works alone.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Pool;
use super::membership::Purpose;
use super::recrypt::RecryptJob;
use super::slots::SlotEdit;
use crate::crypto::MasterKey;
use crate::dataset::keyring::Unlocked;
use crate::format::ids::{Guid, KeyId, ObjectId};
use crate::format::slot::{Slot, SlotSet};
use crate::send::Handover;
use crate::server::{self, Call, Client, Context, Job, Patience, Service};
use crate::{
    BookmarkName, DatasetName, DatasetOptions, DestroyOptions, Error, Name, Progress, Property,
    ReceiveOptions, Result, ScrubOptions, Setting, SnapshotName, SnapshotSelector,
};

#[derive(Serialize, Deserialize)]
pub(super) enum Operation {
    Create {
        name: DatasetName,
        options: DatasetOptions,
        new_key: Option<SlotSet>,
    },
    Rename {
        old: Name,
        new: Name,
        parents: bool,
    },
    Set {
        name: Name,
        settings: Vec<Setting>,
    },
    Inherit {
        name: Name,
        property: Property,
        recursive: bool,
    },
    Snapshot {
        names: Vec<SnapshotName>,
        recursive: bool,
        settings: Vec<Setting>,
    },
    Destroy {
        name: DatasetName,
        snapshots: Option<Vec<SnapshotSelector>>,
        options: DestroyOptions,
    },
    Rollback {
        name: SnapshotName,
        options: DestroyOptions,
    },
    Clone {
        origin: SnapshotName,
        name: DatasetName,
        options: DatasetOptions,
    },
    Promote {
        name: DatasetName,
    },
    Hold {
        tag: String,
        name: SnapshotName,
        recursive: bool,
    },
    Release {
        tag: String,
        name: SnapshotName,
        recursive: bool,
    },
    Bookmark {
        source: Name,
        name: BookmarkName,
    },
    DestroyBookmark {
        name: BookmarkName,
    },
    /// Brings a dataset's committed tree up to date with its mount, or with its log.
    Commit {
        dataset: ObjectId,
        /// Whether the log may be one that a crash has left, which takes the key.
        may_replay: bool,
    },
    EditSlots {
        name: DatasetName,
        key: KeyId,
        edit: SlotEdit,
        command: String,
    },
    AdoptSlots {
        key: KeyId,
        opened: Slot,
    },
    RestoreKey {
        name: DatasetName,
        sets: Vec<SlotSet>,
    },
    SetSize {
        size: Option<u64>,
    },
    ClearErrors,
    Check,
    Scrub {
        options: ScrubOptions,
    },
    Resilver,
    AddMember {
        purpose: Purpose,
        old: Guid,
        path: OsString,
        force: bool,
    },
    RemoveMember {
        member: Guid,
    },
    Recrypt(Box<RecryptJob>),
    EraseAfterRecrypt {
        top: ObjectId,
    },
    AbandonRecrypt {
        name: DatasetName,
        top: ObjectId,
    },
    Receive {
        target: Name,
        options: ReceiveOptions,
        handover: Option<Handover>,
    },
    AbortReceive {
        name: DatasetName,
    },
}

/// An operation, with the paths of the members whose descriptors come first among the call's files.
#[derive(Serialize, Deserialize)]
struct Envelope<T>(T, Vec<OsString>);

impl Operation {
    /// Whether the handle's keys go with it. A server keeps them only until it has answered.
    fn needs_keys(&self) -> bool {
        match self {
            Self::Rename { parents, .. } | Self::Clone { options: DatasetOptions { parents, .. }, .. } => {
                *parents
            }
            Self::Scrub { options } => options.decrypt,
            Self::Create { .. }
            | Self::Snapshot { .. }
            | Self::Commit { may_replay: true, .. }
            | Self::EditSlots { .. }
            | Self::AdoptSlots { .. }
            | Self::Recrypt(_) => true,
            _ => false,
        }
    }

    /// Whether it needs members that have come back, which the server may not have open.
    fn needs_members(&self) -> bool {
        matches!(
            self,
            Self::Scrub { .. } | Self::Resilver | Self::AddMember { .. } | Self::RemoveMember { .. }
        )
    }

    /// Runs it in the process that writes the pool, and returns its encoded outcome.
    fn run(&self, pool: &Pool, progress: &Progress) -> Result<Vec<u8>> {
        fn done(outcome: Result<impl Serialize>) -> Result<Vec<u8>> {
            outcome.map(|outcome| server::encode(&outcome))
        }
        match self {
            Self::Create { name, options, new_key } => {
                done(pool.create_here(name, options, new_key.as_ref()))
            }
            Self::Rename { old, new, parents } => done(pool.rename_here(old, new, *parents)),
            Self::Set { name, settings } => done(pool.set_here(name, settings)),
            Self::Inherit { name, property, recursive } => {
                done(pool.inherit_here(name, property, *recursive))
            }
            Self::Snapshot { names, recursive, settings } => {
                done(pool.snapshot_here(names, *recursive, settings))
            }
            Self::Destroy { name, snapshots, options } => {
                done(pool.destroy_here(name, snapshots.as_deref(), options))
            }
            Self::Rollback { name, options } => done(pool.rollback_here(name, options)),
            Self::Clone { origin, name, options } => done(pool.clone_here(origin, name, options)),
            Self::Promote { name } => done(pool.promote_here(name)),
            Self::Hold { tag, name, recursive } => done(pool.hold_here(tag, name, *recursive)),
            Self::Release { tag, name, recursive } => done(pool.release_here(tag, name, *recursive)),
            Self::Bookmark { source, name } => done(pool.bookmark_here(source, name)),
            Self::DestroyBookmark { name } => done(pool.destroy_bookmark_here(name)),
            Self::Commit { dataset, .. } => done(pool.commit_here(*dataset)),
            Self::EditSlots { name, key, edit, command } => {
                done(pool.edit_slots_here(name, *key, edit, command))
            }
            Self::AdoptSlots { key, opened } => done(pool.adopt_slots_here(*key, opened)),
            Self::RestoreKey { name, sets } => done(pool.restore_key_here(name, sets)),
            Self::SetSize { size } => done(pool.set_size_here(*size)),
            Self::ClearErrors => done(pool.clear_errors_here()),
            Self::Check => done(pool.check_here()),
            Self::Scrub { options } => done(pool.scrub_here(options, progress)),
            Self::Resilver => done(pool.resilver_here(progress)),
            Self::RemoveMember { member } => done(pool.remove_member(*member)),
            Self::Recrypt(job) => done(pool.recrypt_here(job, progress)),
            Self::EraseAfterRecrypt { top } => done(pool.erase_here(*top, progress)),
            Self::AbandonRecrypt { name, top } => done(pool.abandon_recrypt_here(name, *top)),
            Self::AbortReceive { name } => done(pool.abort_receive_here(name)),
            Self::AddMember { .. } | Self::Receive { .. } => {
                Err(Error::InvalidPath { reason: "the request lacks its input" })
            }
        }
    }
}

impl Pool {
    /// Makes a change, and returns its outcome.
    pub(super) fn perform<T: DeserializeOwned>(&self, operation: &Operation) -> Result<T> {
        self.perform_job(operation, None)
    }

    /// The same, for a change that may take long if it is given `progress`. If a server starts
    /// between two of its commits, the operation is begun again there.
    pub(super) fn perform_job<T: DeserializeOwned>(
        &self,
        operation: &Operation,
        progress: Option<&Progress>,
    ) -> Result<T> {
        let ignore = &mut |_: &[u8]| {};
        let outcome = self.here_or_there(
            || operation.run(self, progress.unwrap_or(&Progress::default())),
            |client| {
                self.call(
                    client,
                    operation,
                    None,
                    progress.map(|progress| Job { progress, input: None, notice: ignore }),
                )
            },
        )?;
        server::decode(&outcome).map_err(Error::host)
    }

    /// Runs `there` if the pool has a server, and otherwise `here`, unless that finds that one has started.
    pub(super) fn here_or_there<T>(
        &self,
        mut here: impl FnMut() -> Result<T>,
        there: impl FnOnce(Client) -> Result<T>,
    ) -> Result<T> {
        loop {
            if let Some(client) = self.client()? {
                return there(client);
            }
            match here() {
                Err(Error::Served { .. }) if !self.is_server => {}
                outcome => {
                    self.engine.refresh();
                    return outcome;
                }
            }
        }
    }

    /// A connection to the server that writes the pool, if there is one and this is not it.
    pub(super) fn client(&self) -> Result<Option<Client>> {
        if self.is_server {
            return Ok(None);
        }
        self.store.vdev.check_writable()?;
        Client::to_writer(&self.store, Patience::Endless)
    }

    /// Has a server run an operation. `file` is one that the operation needs.
    pub(super) fn call(
        &self,
        client: Client,
        operation: &Operation,
        file: Option<OwnedFd>,
        job: Option<Job<'_>>,
    ) -> Result<Vec<u8>> {
        let members = self.store.vdev.members().filter(|_| operation.needs_members());
        let members = members.filter_map(|member| {
            Some((std::path::absolute(member.path()).ok()?.into_os_string(), OwnedFd::from(member.reopen()?)))
        });
        let (paths, files): (Vec<_>, Vec<_>) = members.unzip();
        let keys = self
            .unlocked
            .all()
            .into_iter()
            .filter(|_| operation.needs_keys())
            .map(|master| master.to_bytes());
        let call = Call {
            operation: server::encode(&Envelope(operation, paths)),
            keys: keys.collect(),
            threads: self.threads,
            is_job: false,
        };
        let outcome =
            client.call(call, &files.iter().chain(&file).map(AsFd::as_fd).collect::<Vec<_>>(), job)?;
        self.store
            .has_committed
            .fetch_or(!matches!(operation, Operation::Commit { .. } | Operation::Check), Relaxed);
        if matches!(
            operation,
            Operation::Destroy { .. }
                | Operation::Rollback { .. }
                | Operation::EraseAfterRecrypt { .. }
                | Operation::AbortReceive { .. }
        ) {
            // The keys that the kernel holds are this user's, and out of the server's reach.
            self.inspect(|catalog, _| self.unlocked.unload_unused(catalog))?;
        }
        Ok(outcome)
    }

    /// What a server that is started from this handle does with its clients' calls.
    pub(super) fn service(&self) -> Service {
        let (engine, name, root_status) = (self.engine.clone(), self.name.clone(), self.root_status);
        Box::new(move |call, mut context: Context<'_>| {
            let Envelope::<Operation>(operation, paths) =
                server::decode(&call.operation).map_err(Error::host)?;
            let (store, unlocked) = (engine.store.clone(), Unlocked::default());
            call.keys.iter().for_each(|bytes| drop(unlocked.insert(MasterKey::from_bytes(bytes))));
            let pool = Pool {
                store,
                engine: engine.clone(),
                unlocked,
                threads: call.threads.clamp(1, 64),
                name: name.clone(),
                root_status,
                is_server: true,
            };
            let mut files = std::mem::take(&mut context.files).into_iter();
            paths.iter().zip(files.by_ref()).for_each(|(path, file)| pool.welcome_back(path.as_ref(), file));
            let outcome = match (operation, files.next()) {
                (Operation::AddMember { purpose, old, path, force }, Some(file)) => {
                    super::devices::from_client(path.as_ref(), file)
                        .and_then(|device| pool.add_member(purpose, old, device, force))
                        .map(|()| Vec::new())
                }
                (Operation::Receive { target, options, handover }, _) => {
                    pool.receive_from_client(&target, &options, handover, &context).map(|()| Vec::new())
                }
                (operation, _) => operation.run(&pool, context.progress),
            };
            engine.refresh();
            outcome.inspect_err(|error| {
                if matches!(error, Error::Device { .. } | Error::Damaged(_) | Error::HostFull { .. }) {
                    log::error!("a command has failed: {error}");
                }
            })
        })
    }
}
