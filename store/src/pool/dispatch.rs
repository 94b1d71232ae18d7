//! Running an operation in the process that writes the pool.
//!
//! A server runs its clients' operations by the same code as a process that works alone.

use serde::Serialize;

use super::Pool;
use super::operations::{Envelope, Operation};
use crate::crypto::MasterKey;
use crate::dataset::keyring::Unlocked;
use crate::server::{self, Context, Service};
use crate::{Error, Progress, Result};

impl Operation {
    /// Runs it in the process that writes the pool, and returns its encoded outcome.
    pub(super) fn run(&self, pool: &Pool, progress: &Progress) -> Result<Vec<u8>> {
        fn done(outcome: Result<impl Serialize>) -> Result<Vec<u8>> {
            outcome.map(|outcome| server::encode(&outcome))
        }
        match self {
            Self::Create { name, options, new_key } => {
                done(pool.create_here(name, options, new_key.as_ref()))
            }
            Self::Rename { old, new, parents, recursive } => {
                done(pool.rename_here(old, new, *parents, *recursive))
            }
            Self::Set { name, settings, may_shrink } => done(pool.set_here(name, settings, *may_shrink)),
            Self::Inherit { name, property, recursive, to_received } => {
                done(pool.inherit_here(name, property, *recursive, *to_received))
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
            Self::SetCacheSize { bytes } => done(pool.with_bucket(|bucket| bucket.set_cache_bytes(*bytes))),
            Self::SetSyncsToBucket { is_on } => {
                done(pool.with_bucket(|bucket| bucket.set_syncs_to_bucket(*is_on)))
            }
            Self::Sync => done(pool.sync_here()),
            Self::Trim => done(pool.trim_here()),
            Self::ClearErrors => done(pool.clear_errors_here()),
            Self::ClearMemberErrors { member } => done(pool.clear_member_errors_here(*member)),
            Self::Check => done(pool.check_here()),
            Self::Scrub { options } => done(pool.scrub_here(options, progress)),
            Self::Resilver => done(pool.resilver_here(progress)),
            Self::RemoveMember { member } => done(pool.remove_member(*member)),
            Self::SetOffline { member, is_offline } => done(pool.set_offline_here(*member, *is_offline)),
            Self::Split { new, members } => done(pool.split_here(new, members)),
            Self::Recrypt(job) => done(pool.recrypt_here(job, progress)),
            Self::EraseAfterRecrypt { top } => done(pool.erase_here(*top, progress)),
            Self::AbandonRecrypt { name, top } => done(pool.abandon_recrypt_here(name, *top)),
            Self::AbortReceive { name } => done(pool.abort_receive_here(name)),
            Self::AddMember { .. } | Self::AddGroups { .. } | Self::Receive { .. } => {
                Err(Error::InvalidPath { reason: "the request lacks its input" })
            }
        }
    }
}

impl Pool {
    /// What a server that is started from this handle does with its clients' calls.
    pub(super) fn service(&self) -> Service {
        let (engine, name, root_status) = (self.engine.clone(), self.name.clone(), self.root_status);
        Box::new(move |call, mut context: Context<'_>| {
            let Envelope::<Operation>(operation, paths, client_ids) =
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
                client_ids: Some(client_ids),
                alternate_root: None,
            };
            let mut files = std::mem::take(&mut context.files).into_iter();
            paths.iter().zip(files.by_ref()).for_each(|(path, file)| pool.welcome_back(path.as_ref(), file));
            if operation.weighs_free_space() {
                // What has been removed through a mount is free only after a commit. Should that fail, the operation says why.
                let _ = engine.commit_all();
            }
            let outcome = match (operation, files.next()) {
                (Operation::AddMember { purpose, old, path, force }, Some(file)) => {
                    super::devices::from_client(path.as_ref(), file)
                        .and_then(|device| pool.add_member(purpose, old, device, force))
                        .map(|()| Vec::new())
                }
                (Operation::AddGroups { shapes, paths, force }, first) => {
                    let members = paths.into_iter().zip(first.into_iter().chain(files)).collect();
                    pool.add_groups_from_client(&shapes, members, force).map(|()| Vec::new())
                }
                (Operation::Receive { target, options, handover }, _) => {
                    pool.receive_from_client(&target, &options, *handover, &context).map(|()| Vec::new())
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
