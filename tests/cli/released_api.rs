//! The public API of the first release (commit b7eba19): its functions, fields, variants and traits. It must go on compiling.

#![allow(dead_code, unused_imports, clippy::all, reason = "the compiler is the test")]

use std::ffi::OsString;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io::{self, Read, Seek, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use cenote_store::*;
use zeroize::Zeroizing;

fn is<T>(_: T) {}

#[rustfmt::skip]
mod block {
    use super::*;
    fn traits() where Block: Clone + Debug + PartialEq + Eq {}
    fn field_file_offset(it: Block) -> u64 { it.file_offset }
    fn field_length(it: Block) -> u64 { it.length }
    fn field_member(it: Block) -> PathBuf { it.member }
    fn field_member_offset(it: Block) -> u64 { it.member_offset }
    fn field_stored(it: Block) -> u64 { it.stored }
}

#[rustfmt::skip]
mod change {
    use super::*;
    fn traits() where Change: Clone + Debug + PartialEq + Eq {}
    fn field_kind(it: Change) -> ChangeKind { it.kind }
    fn field_path(it: Change) -> PathBuf { it.path }
    fn field_file_type(it: Change) -> FileType { it.file_type }
}

#[rustfmt::skip]
mod change_kind {
    use super::*;
    fn traits() where ChangeKind: Clone + Debug + PartialEq + Eq {}
    fn variants(it: ChangeKind) { match it {
        ChangeKind::Added => {}
        ChangeKind::Removed => {}
        ChangeKind::Modified => {}
        ChangeKind::Linked(it) => is::<i64>(it),
        ChangeKind::Renamed(it) => is::<PathBuf>(it),
        _ => {}
    } }
}

#[rustfmt::skip]
mod check_report {
    use super::*;
    fn traits() where CheckReport: Debug + Default {}
    fn field_problems(it: CheckReport) -> Vec<String> { it.problems }
    fn field_damage(it: CheckReport) -> Vec<(String, Error)> { it.damage }
    fn is_clean(it: &CheckReport) -> bool { CheckReport::is_clean(it) }
}

#[rustfmt::skip]
mod cipher {
    use super::*;
    fn traits() where Cipher: Clone + Copy + Debug + PartialEq + Eq + Hash + Display {}
    fn variants(it: Cipher) { match it {
        Cipher::Aes128Ccm => {}
        Cipher::Aes192Ccm => {}
        Cipher::Aes256Ccm => {}
        Cipher::Aes128Gcm => {}
        Cipher::Aes192Gcm => {}
        Cipher::Aes256Gcm => {}
        _ => {}
    } }
    fn name(it: Cipher) -> &'static str { Cipher::name(it) }
}

#[rustfmt::skip]
mod copier {
    use super::*;
    fn field_recursive(it: Copier<'_>) -> bool { it.recursive }
    fn field_no_clobber(it: Copier<'_>) -> bool { it.no_clobber }
    fn field_progress<'a>(it: Copier<'a>) -> &'a Progress { it.progress }
    fn field_report<'a>(it: Copier<'a>) -> &'a mut dyn FnMut(Notice) { it.report }
    fn new<'a>(progress: &'a Progress, report: &'a mut dyn FnMut(Notice)) -> Copier<'a> { Copier::new(progress, report) }
}

#[rustfmt::skip]
mod create_plan {
    use super::*;
    fn traits() where CreatePlan: Clone + Debug + Default {}
    fn field_unlock(it: CreatePlan) -> Option<DatasetName> { it.unlock }
    fn field_new_key(it: CreatePlan) -> Option<KeyRequest> { it.new_key }
}

#[rustfmt::skip]
mod damage {
    use super::*;
    fn traits() where Damage: Clone + Debug + PartialEq + Eq + Display {}
    fn field_fault(it: Damage) -> Fault { it.fault }
    fn field_location(it: Damage) -> Option<(PathBuf, u64)> { it.location }
}

#[rustfmt::skip]
mod damaged {
    use super::*;
    fn traits() where Damaged: Clone + Debug {}
    fn field_name(it: Damaged) -> String { it.name }
    fn field_dataset(it: Damaged) -> Option<Name> { it.dataset }
    fn inodes(it: &Damaged) -> Vec<RangeInclusive<u64>> { Damaged::inodes(it) }
}

#[rustfmt::skip]
mod dataset_name {
    use super::*;
    fn traits() where DatasetName: Clone + Debug + PartialEq + Eq + PartialOrd + Ord + Hash + FromStr + Display {}
    fn as_str(it: &DatasetName) -> &str { DatasetName::as_str(it) }
    fn pool(it: &DatasetName) -> &str { DatasetName::pool(it) }
    fn parent(it: &DatasetName) -> Option<DatasetName> { DatasetName::parent(it) }
    fn snapshot(it: &DatasetName, name: &str) -> Result<SnapshotName> { DatasetName::snapshot(it, name) }
    fn is_within(it: &DatasetName, ancestor: &DatasetName) -> bool { DatasetName::is_within(it, ancestor) }
}

#[rustfmt::skip]
mod dataset_options {
    use super::*;
    fn traits() where DatasetOptions: Clone + Debug + Default {}
    fn field_parents(it: DatasetOptions) -> bool { it.parents }
    fn field_settings(it: DatasetOptions) -> Vec<Setting> { it.settings }
}

#[rustfmt::skip]
mod destroy_options {
    use super::*;
    fn traits() where DestroyOptions: Clone + Copy + Debug + Default {}
    fn field_recursive(it: DestroyOptions) -> bool { it.recursive }
    fn field_dependents(it: DestroyOptions) -> bool { it.dependents }
    fn field_dry_run(it: DestroyOptions) -> bool { it.dry_run }
}

#[rustfmt::skip]
mod destroyed {
    use super::*;
    fn traits() where Destroyed: Clone + Debug + Default {}
    fn field_names(it: Destroyed) -> Vec<Name> { it.names }
    fn field_freed_bytes(it: Destroyed) -> u64 { it.freed_bytes }
}

#[rustfmt::skip]
mod dir_entry {
    use super::*;
    fn traits() where DirEntry: Clone + Debug + PartialEq + Eq {}
    fn field_name(it: DirEntry) -> OsString { it.name }
    fn field_file_type(it: DirEntry) -> FileType { it.file_type }
}

#[rustfmt::skip]
mod entry {
    use super::*;
    fn name<'a, 's>(it: &'s Entry<'a>) -> &'s Name { Entry::name(it) }
    fn properties<'a>(it: &Entry<'a>) -> Result<Vec<Property>> { Entry::properties(it) }
    fn get<'a>(it: &Entry<'a>, property: &Property) -> Result<(PropertyValue, Source)> { Entry::get(it, property) }
}

#[rustfmt::skip]
mod error {
    use super::*;
    fn traits() where Error: Debug + std::error::Error + From<Fault> + Send + Sync {}
    fn variants(it: Error) { match it {
        Error::Device { path, source } => is::<(PathBuf, io::Error)>((path, source)),
        Error::Host { source } => is::<(io::Error,)>((source,)),
        Error::NotAPool { path } => is::<(PathBuf,)>((path,)),
        Error::UnsupportedVersion { found, supported } => is::<(u32, u32)>((found, supported)),
        Error::UnsupportedFeatures { names } => is::<(Vec<String>,)>((names,)),
        Error::NotEmpty { path } => is::<(PathBuf,)>((path,)),
        Error::Truncated { path, actual_bytes, expected_bytes } => is::<(PathBuf, u64, u64)>((path, actual_bytes, expected_bytes)),
        Error::InvalidMember { path, reason } => is::<(PathBuf, String)>((path, reason)),
        Error::Faulted { lost } => is::<(Vec<PathBuf>,)>((lost,)),
        Error::Diverged { newer, older } => is::<(PathBuf, PathBuf)>((newer, older)),
        Error::Resilvering => {}
        Error::Damaged(it) => is::<Damage>(it),
        Error::PoolReadOnly { reason } => is::<(String,)>((reason,)),
        Error::Aborted => {}
        Error::Interrupted => {}
        Error::PoolFull => {}
        Error::HostFull { path } => is::<(PathBuf,)>((path,)),
        Error::QuotaExceeded { dataset, property } => is::<(String, &'static str)>((dataset, property)),
        Error::ReadOnly { dataset } => is::<(String,)>((dataset,)),
        Error::NoSuchDataset { name } => is::<(String,)>((name,)),
        Error::DatasetExists { name } => is::<(String,)>((name,)),
        Error::NoSuchParent { name } => is::<(String,)>((name,)),
        Error::InvalidName { name, reason } => is::<(String, String)>((name, reason)),
        Error::UnknownProperty { property } => is::<(String,)>((property,)),
        Error::InvalidProperty { property, reason } => is::<(String, String)>((property, reason)),
        Error::Refused { name, reason } => is::<(String, String)>((name, reason)),
        Error::Busy { reason } => is::<(String,)>((reason,)),
        Error::InvalidStream { reason } => is::<(String,)>((reason,)),
        Error::WrongKey { root } => is::<(String,)>((root,)),
        Error::KeyUnavailable { root } => is::<(String,)>((root,)),
        Error::InvalidSecret { reason } => is::<(String,)>((reason,)),
        Error::KeyFile { path, source } => is::<(PathBuf, io::Error)>((path, source)),
        Error::NotEncrypted { dataset } => is::<(String,)>((dataset,)),
        Error::NoKeyring { reason } => is::<(String,)>((reason,)),
        Error::NotFound => {}
        Error::Exists => {}
        Error::NotADirectory => {}
        Error::IsADirectory => {}
        Error::DirectoryNotEmpty => {}
        Error::InvalidPath { reason } => is::<(&'static str,)>((reason,)),
        Error::Limit { what, limit } => is::<(&'static str, &'static str)>((what, limit)),
        _ => {}
    } }
    fn severity(it: &Error) -> Severity { Error::severity(it) }
    fn errno(it: &Error) -> i32 { Error::errno(it) }
    fn subject(it: &Error) -> Option<&str> { Error::subject(it) }
}

#[rustfmt::skip]
mod error_counts {
    use super::*;
    fn traits() where ErrorCounts: Clone + Copy + Debug + Default + PartialEq + Eq {}
    fn field_read(it: ErrorCounts) -> u64 { it.read }
    fn field_write(it: ErrorCounts) -> u64 { it.write }
    fn field_checksum(it: ErrorCounts) -> u64 { it.checksum }
    fn is_zero(it: &ErrorCounts) -> bool { ErrorCounts::is_zero(it) }
}

#[rustfmt::skip]
mod fault {
    use super::*;
    fn traits() where Fault: Clone + Copy + Debug + PartialEq + Eq {}
    fn variants(it: Fault) { match it {
        Fault::Checksum => {}
        Fault::Unreadable => {}
        Fault::Truncated => {}
        Fault::Authentication => {}
        Fault::Malformed(it) => is::<&'static str>(it),
        _ => {}
    } }
}

#[rustfmt::skip]
mod file {
    use super::*;
    fn traits() where File<'static>: Read + Seek {}
}

#[rustfmt::skip]
mod file_type {
    use super::*;
    fn traits() where FileType: Clone + Copy + Debug + PartialEq + Eq {}
    fn variants(it: FileType) { match it {
        FileType::File => {}
        FileType::Directory => {}
        FileType::Symlink => {}
        FileType::Fifo => {}
        FileType::CharDevice => {}
        FileType::BlockDevice => {}
        FileType::Socket => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod file_writer {
    use super::*;
    fn traits() where FileWriter<'static>: Read + Write + Seek {}
    fn set_len<'a>(it: &mut FileWriter<'a>, size: u64) -> Result<()> { FileWriter::set_len(it, size) }
}

#[rustfmt::skip]
mod health {
    use super::*;
    fn traits() where Health: Clone + Debug + Default {}
    fn field_last_scrub(it: Health) -> Option<ScrubSummary> { it.last_scrub }
    fn field_damaged(it: Health) -> Vec<Damaged> { it.damaged }
    fn field_unlisted_blocks(it: Health) -> u64 { it.unlisted_blocks }
}

#[rustfmt::skip]
mod history_entry {
    use super::*;
    fn traits() where HistoryEntry: Clone + Debug {}
    fn field_time(it: HistoryEntry) -> i64 { it.time }
    fn field_command(it: HistoryEntry) -> String { it.command }
}

#[rustfmt::skip]
mod hold {
    use super::*;
    fn traits() where Hold: Clone + Debug + PartialEq + Eq {}
    fn field_tag(it: Hold) -> String { it.tag }
    fn field_time(it: Hold) -> i64 { it.time }
}

#[rustfmt::skip]
mod identity {
    use super::*;
    fn traits() where Identity: Clone + Debug + PartialEq + Eq {}
    fn field_name(it: Identity) -> String { it.name }
    fn field_pool(it: Identity) -> u64 { it.pool }
    fn field_member(it: Identity) -> u64 { it.member }
}

#[rustfmt::skip]
mod kernel_keyring {
    use super::*;
    fn traits() where KernelKeyring: Clone + Copy + Debug + PartialEq + Eq {}
    fn variants(it: KernelKeyring) { match it {
        KernelKeyring::User => {}
        KernelKeyring::Session => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod key_format {
    use super::*;
    fn traits() where KeyFormat: Clone + Copy + Debug + Default + PartialEq + Eq + Display {}
    fn variants(it: KeyFormat) { match it {
        KeyFormat::Passphrase => {}
        KeyFormat::Hex => {}
        KeyFormat::Raw => {}
        KeyFormat::Recovery => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod key_location {
    use super::*;
    fn traits() where KeyLocation: Clone + Debug + PartialEq + Eq + FromStr {}
    fn variants(it: KeyLocation) { match it {
        KeyLocation::Prompt => {}
        KeyLocation::File(it) => is::<PathBuf>(it),
        _ => {}
    } }
}

#[rustfmt::skip]
mod key_options {
    use super::*;
    fn traits() where KeyOptions: Clone + Debug + Default {}
    fn field_settings(it: KeyOptions) -> Vec<Setting> { it.settings }
    fn field_label(it: KeyOptions) -> Option<String> { it.label }
    fn field_is_recovery(it: KeyOptions) -> bool { it.is_recovery }
}

#[rustfmt::skip]
mod key_request {
    use super::*;
    fn traits() where KeyRequest: Clone + Debug + PartialEq + Eq {}
    fn field_root(it: KeyRequest) -> DatasetName { it.root }
    fn field_format(it: KeyRequest) -> KeyFormat { it.format }
    fn field_accepted(it: KeyRequest) -> Vec<KeyFormat> { it.accepted }
    fn field_location(it: KeyRequest) -> KeyLocation { it.location }
}

#[rustfmt::skip]
mod key_slot {
    use super::*;
    fn traits() where KeySlot: Clone + Debug + PartialEq + Eq {}
    fn field_number(it: KeySlot) -> Option<u32> { it.number }
    fn field_label(it: KeySlot) -> String { it.label }
    fn field_format(it: KeySlot) -> KeyFormat { it.format }
    fn field_created(it: KeySlot) -> i64 { it.created }
    fn field_kdf_cost(it: KeySlot) -> Option<(u64, u32)> { it.kdf_cost }
    fn field_state(it: KeySlot) -> SlotState { it.state }
}

#[rustfmt::skip]
mod layout {
    use super::*;
    fn traits() where Layout: Clone + Copy + Debug + PartialEq + Eq + Display + FromStr {}
    fn variants(it: Layout) { match it {
        Layout::Single => {}
        Layout::Mirror => {}
        Layout::Raidz1 => {}
        Layout::Raidz2 => {}
        Layout::Raidz3 => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod member_state {
    use super::*;
    fn traits() where MemberState: Clone + Copy + Debug + PartialEq + Eq {}
    fn variants(it: MemberState) { match it {
        MemberState::Online => {}
        MemberState::Stale => {}
        MemberState::Failed => {}
        MemberState::Missing => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod member_status {
    use super::*;
    fn traits() where MemberStatus: Clone + Debug {}
    fn field_path(it: MemberStatus) -> PathBuf { it.path }
    fn field_guid(it: MemberStatus) -> u64 { it.guid }
    fn field_state(it: MemberStatus) -> MemberState { it.state }
    fn field_errors(it: MemberStatus) -> ErrorCounts { it.errors }
    fn field_replaces(it: MemberStatus) -> Option<u64> { it.replaces }
}

#[rustfmt::skip]
mod members {
    use super::*;
    fn traits() where Members: Clone + Debug {}
    fn field_layout(it: Members) -> Layout { it.layout }
    fn field_data_members(it: Members) -> u32 { it.data_members }
    fn field_members(it: Members) -> Vec<MemberStatus> { it.members }
    fn field_spare(it: Members) -> Option<u32> { it.spare }
    fn field_strangers(it: Members) -> Vec<PathBuf> { it.strangers }
    fn in_state<'s>(it: &'s Members, state: MemberState) -> impl Iterator<Item = &'s MemberStatus> { Members::in_state(it, state) }
    fn is_degraded(it: &Members) -> bool { Members::is_degraded(it) }
}

#[rustfmt::skip]
mod metadata {
    use super::*;
    fn traits() where Metadata: Clone + Debug + PartialEq + Eq {}
    fn field_file_type(it: Metadata) -> FileType { it.file_type }
    fn field_size(it: Metadata) -> u64 { it.size }
    fn field_mode(it: Metadata) -> u32 { it.mode }
    fn field_uid(it: Metadata) -> u32 { it.uid }
    fn field_gid(it: Metadata) -> u32 { it.gid }
    fn field_links(it: Metadata) -> u32 { it.links }
    fn field_modified(it: Metadata) -> SystemTime { it.modified }
    fn field_inode(it: Metadata) -> u64 { it.inode }
    fn field_allocated_bytes(it: Metadata) -> u64 { it.allocated_bytes }
    fn field_device(it: Metadata) -> (u32, u32) { it.device }
}

#[rustfmt::skip]
mod mount {
    use super::*;
    fn traits() where Mount: Send {}
    fn point(it: &Mount) -> &MountPoint { Mount::point(it) }
    fn serve(it: Mount) -> Result<()> { Mount::serve(it) }
}

#[rustfmt::skip]
mod mount_options {
    use super::*;
    fn traits() where MountOptions: Clone + Debug + Default + FromStr {}
}

#[rustfmt::skip]
mod mount_point {
    use super::*;
    fn traits() where MountPoint: Clone + Debug + PartialEq + Eq {}
    fn field_name(it: MountPoint) -> String { it.name }
    fn field_directory(it: MountPoint) -> PathBuf { it.directory }
    fn field_device(it: MountPoint) -> u64 { it.device }
    fn all() -> Result<Vec<MountPoint>> { MountPoint::all() }
}

#[rustfmt::skip]
mod name {
    use super::*;
    fn traits() where Name: Clone + Debug + PartialEq + Eq + Hash + FromStr + From<DatasetName> + From<SnapshotName> + Display {}
    fn variants(it: Name) { match it {
        Name::Dataset(it) => is::<DatasetName>(it),
        Name::Snapshot(it) => is::<SnapshotName>(it),
        Name::Bookmark(it) => is::<BookmarkName>(it),
    } }
    fn dataset(it: &Name) -> &DatasetName { Name::dataset(it) }
}

#[rustfmt::skip]
mod notice {
    use super::*;
    fn traits() where Notice: Debug {}
    fn variants(it: Notice) { match it {
        Notice::Failed { path, error, .. } => is::<(PathBuf, Error)>((path, error)),
        Notice::Warning { path, message, .. } => is::<(PathBuf, String)>((path, message)),
    } }
}

#[rustfmt::skip]
mod outgoing {
    use super::*;
    fn measure(it: &Outgoing, visit: impl FnMut(&Transfer) -> Result<()>) -> Result<u64> { Outgoing::measure(it, visit) }
    fn write_to(it: &Outgoing, stream: &mut dyn Write, progress: &Progress) -> Result<()> { Outgoing::write_to(it, stream, progress) }
}

#[rustfmt::skip]
mod pool {
    use super::*;
    fn traits() where Pool: Send + Sync {}
    fn diff(it: &Pool, from: &SnapshotName, to: &Name, visit: impl FnMut(Change) -> Result<()>) -> Result<()> { Pool::diff(it, from, to, visit) }
    fn plan_create(it: &Pool, name: &DatasetName, options: &DatasetOptions) -> Result<CreatePlan> { Pool::plan_create(it, name, options) }
    fn create_dataset(it: &Pool, name: &DatasetName, options: &DatasetOptions, secret: Option<&Secret>) -> Result<()> { Pool::create_dataset(it, name, options, secret) }
    fn rename(it: &Pool, old: &Name, new: &Name, parents: bool) -> Result<()> { Pool::rename(it, old, new, parents) }
    fn set(it: &Pool, name: &Name, settings: &[Setting]) -> Result<()> { Pool::set(it, name, settings) }
    fn inherit(it: &Pool, name: &Name, property: &Property, recursive: bool) -> Result<()> { Pool::inherit(it, name, property, recursive) }
    fn exists(it: &Pool, name: &Name) -> Result<bool> { Pool::exists(it, name) }
    fn list(it: &Pool, names: &[Name], selection: &Selection, visit: impl FnMut(&Entry<'_>) -> Result<()>) -> Result<()> { Pool::list(it, names, selection, visit) }
    fn scrub(it: &Pool, options: &ScrubOptions, progress: &Progress) -> Result<ScrubReport> { Pool::scrub(it, options, progress) }
    fn health(it: &Pool) -> Result<Health> { Pool::health(it) }
    fn damaged_files(it: &Pool, damaged: &Damaged) -> Result<Vec<PathBuf>> { Pool::damaged_files(it, damaged) }
    fn check(it: &Pool) -> Result<CheckReport> { Pool::check(it) }
    fn key_request(it: &Pool, name: &DatasetName) -> Result<Option<KeyRequest>> { Pool::key_request(it, name) }
    fn encryption_root(it: &Pool, name: &DatasetName) -> Result<Option<DatasetName>> { Pool::encryption_root(it, name) }
    fn unlock(it: &Pool, name: &DatasetName, secret: &Secret) -> Result<()> { Pool::unlock(it, name, secret) }
    fn is_unlocked(it: &Pool, name: &DatasetName) -> Result<bool> { Pool::is_unlocked(it, name) }
    fn use_keyring(it: &mut Pool, keyring: KernelKeyring) { Pool::use_keyring(it, keyring) }
    fn is_key_loaded(it: &Pool, name: &DatasetName) -> Result<bool> { Pool::is_key_loaded(it, name) }
    fn unlock_with_loaded_key(it: &Pool, name: &DatasetName) -> Result<bool> { Pool::unlock_with_loaded_key(it, name) }
    fn load_key(it: &Pool, name: &DatasetName) -> Result<()> { Pool::load_key(it, name) }
    fn unload_key(it: &Pool, name: &DatasetName) -> Result<bool> { Pool::unload_key(it, name) }
    fn unload_all_keys(it: &Pool) -> Result<()> { Pool::unload_all_keys(it) }
    fn key_needed(name: &DatasetName, settings: &[Setting]) -> Result<Option<KeyRequest>> { Pool::key_needed(name, settings) }
    fn create(path: impl AsRef<Path>, name: &DatasetName, options: &PoolOptions, secret: Option<&Secret>) -> Result<Pool> { Pool::create(path, name, options, secret) }
    fn create_over(layout: Layout, paths: &[impl AsRef<Path>], name: &DatasetName, options: &PoolOptions, secret: Option<&Secret>) -> Result<Pool> { Pool::create_over(layout, paths, name, options, secret) }
    fn open(path: impl AsRef<Path>) -> Result<Pool> { Pool::open(path) }
    fn open_over(paths: &[impl AsRef<Path>]) -> Result<Pool> { Pool::open_over(paths) }
    fn status(it: &Pool) -> Result<PoolStatus> { Pool::status(it) }
    fn set_size(it: &Pool, size: Option<u64>) -> Result<()> { Pool::set_size(it, size) }
    fn history(it: &Pool) -> Result<Vec<HistoryEntry>> { Pool::history(it) }
    fn destroy(it: Pool) -> Result<()> { Pool::destroy(it) }
    fn identify(path: impl AsRef<Path>) -> Result<Identity> { Pool::identify(path) }
    fn examine(paths: &[impl AsRef<Path>]) -> Result<Members> { Pool::examine(paths) }
    fn members(it: &Pool) -> Result<Members> { Pool::members(it) }
    fn is_redundant(it: &Pool) -> bool { Pool::is_redundant(it) }
    fn clear_errors(it: &Pool) -> Result<()> { Pool::clear_errors(it) }
    fn attach(it: &Pool, existing: impl AsRef<Path>, new: impl AsRef<Path>, force: bool) -> Result<()> { Pool::attach(it, existing, new, force) }
    fn replace(it: &Pool, old: impl AsRef<Path>, new: impl AsRef<Path>, force: bool) -> Result<()> { Pool::replace(it, old, new, force) }
    fn detach(it: &Pool, member: impl AsRef<Path>) -> Result<()> { Pool::detach(it, member) }
    fn resilver(it: &Pool, progress: &Progress) -> Result<ResilverReport> { Pool::resilver(it, progress) }
    fn name(it: &Pool) -> &DatasetName { Pool::name(it) }
    fn set_threads(it: &mut Pool, threads: usize) { Pool::set_threads(it, threads) }
    fn on_wait(it: &mut Pool, notify: impl Fn(Option<u32>) + Send + Sync + 'static) { Pool::on_wait(it, notify) }
    fn warning(it: &Pool) -> Option<String> { Pool::warning(it) }
    fn feature_warning(it: &Pool) -> Option<String> { Pool::feature_warning(it) }
    fn mount(it: &Pool, name: &Name, directory: impl AsRef<Path>, options: &MountOptions) -> Result<Mount> { Pool::mount(it, name, directory, options) }
    fn mount_point(it: &Pool, name: &Name) -> Result<Option<PathBuf>> { Pool::mount_point(it, name) }
    fn locked_logs(it: &Pool) -> Result<Vec<DatasetName>> { Pool::locked_logs(it) }
    fn read(it: &Pool, name: &Name) -> Result<Reader> { Pool::read(it, name) }
    fn plan_recrypt(it: &Pool, name: &DatasetName, options: &RecryptOptions) -> Result<RecryptPlan> { Pool::plan_recrypt(it, name, options) }
    fn recrypt(it: &Pool, name: &DatasetName, options: &RecryptOptions, secret: Option<&Secret>, progress: &Progress) -> Result<()> { Pool::recrypt(it, name, options, secret, progress) }
    fn erase_after_recrypt(it: &Pool, name: &DatasetName, progress: &Progress) -> Result<bool> { Pool::erase_after_recrypt(it, name, progress) }
    fn abandon_recrypt(it: &Pool, name: &DatasetName) -> Result<()> { Pool::abandon_recrypt(it, name) }
    fn send(it: &Pool, snapshot: &SnapshotName, options: &SendOptions) -> Result<Outgoing> { Pool::send(it, snapshot, options) }
    fn resume_send(it: &Pool, token: &ResumeToken) -> Result<Outgoing> { Pool::resume_send(it, token) }
    fn receive(it: &Pool, target: &Name, options: &ReceiveOptions, stream: impl Read + Send + 'static, progress: &Progress, received: impl FnMut(&SnapshotName)) -> Result<()> { Pool::receive(it, target, options, stream, progress, received) }
    fn abort_receive(it: &Pool, name: &DatasetName) -> Result<()> { Pool::abort_receive(it, name) }
    fn prove(it: &Pool, name: &DatasetName, secret: &Secret) -> Result<Proof> { Pool::prove(it, name, secret) }
    fn key_slots(it: &Pool, name: &DatasetName) -> Result<Vec<KeySlot>> { Pool::key_slots(it, name) }
    fn slot_copies(it: &Pool, name: &DatasetName) -> Result<Vec<SlotCopy>> { Pool::slot_copies(it, name) }
    fn plan_add_key(it: &Pool, name: &DatasetName, options: &KeyOptions) -> Result<KeyRequest> { Pool::plan_add_key(it, name, options) }
    fn plan_change_key(it: &Pool, name: &DatasetName, old: Option<&Proof>, options: &KeyOptions) -> Result<KeyRequest> { Pool::plan_change_key(it, name, old, options) }
    fn change_key(it: &Pool, name: &DatasetName, old: &Proof, new: &Secret, options: &KeyOptions) -> Result<()> { Pool::change_key(it, name, old, new, options) }
    fn add_key(it: &Pool, name: &DatasetName, secret: &Secret, options: &KeyOptions) -> Result<KeySlot> { Pool::add_key(it, name, secret, options) }
    fn remove_key(it: &Pool, name: &DatasetName, slot: &KeySlot) -> Result<()> { Pool::remove_key(it, name, slot) }
    fn backup_key(it: &Pool, name: &DatasetName) -> Result<Vec<u8>> { Pool::backup_key(it, name) }
    fn restore_key(it: &Pool, name: &DatasetName, backup: &[u8], secret: Option<&Secret>) -> Result<()> { Pool::restore_key(it, name, backup, secret) }
    fn snapshot(it: &Pool, names: &[SnapshotName], recursive: bool, settings: &[Setting]) -> Result<()> { Pool::snapshot(it, names, recursive, settings) }
    fn destroy_dataset(it: &Pool, name: &DatasetName, options: &DestroyOptions) -> Result<Destroyed> { Pool::destroy_dataset(it, name, options) }
    fn destroy_snapshots(it: &Pool, name: &DatasetName, selectors: &[SnapshotSelector], options: &DestroyOptions) -> Result<Destroyed> { Pool::destroy_snapshots(it, name, selectors, options) }
    fn rollback(it: &Pool, name: &SnapshotName, options: &DestroyOptions) -> Result<()> { Pool::rollback(it, name, options) }
    fn clone_snapshot(it: &Pool, origin: &SnapshotName, name: &DatasetName, options: &DatasetOptions) -> Result<()> { Pool::clone_snapshot(it, origin, name, options) }
    fn promote(it: &Pool, name: &DatasetName) -> Result<()> { Pool::promote(it, name) }
    fn hold(it: &Pool, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> { Pool::hold(it, tag, name, recursive) }
    fn release(it: &Pool, tag: &str, name: &SnapshotName, recursive: bool) -> Result<()> { Pool::release(it, tag, name, recursive) }
    fn holds(it: &Pool, name: &SnapshotName) -> Result<Vec<Hold>> { Pool::holds(it, name) }
    fn bookmark(it: &Pool, source: &Name, name: &BookmarkName) -> Result<()> { Pool::bookmark(it, source, name) }
    fn destroy_bookmark(it: &Pool, name: &BookmarkName) -> Result<()> { Pool::destroy_bookmark(it, name) }
    fn write(it: &Pool, name: &DatasetName) -> Result<Writer> { Pool::write(it, name) }
    fn write_to_remove(it: &Pool, name: &DatasetName) -> Result<Writer> { Pool::write_to_remove(it, name) }
}

#[rustfmt::skip]
mod pool_options {
    use super::*;
    fn traits() where PoolOptions: Clone + Debug + Default {}
    fn field_force(it: PoolOptions) -> bool { it.force }
    fn field_size(it: PoolOptions) -> Option<u64> { it.size }
    fn field_settings(it: PoolOptions) -> Vec<Setting> { it.settings }
}

#[rustfmt::skip]
mod pool_status {
    use super::*;
    fn traits() where PoolStatus: Debug {}
    fn field_guid(it: PoolStatus) -> u64 { it.guid }
    fn field_size(it: PoolStatus) -> u64 { it.size }
    fn field_allocated(it: PoolStatus) -> u64 { it.allocated }
    fn field_free(it: PoolStatus) -> u64 { it.free }
    fn field_dedup_ratio(it: PoolStatus) -> f64 { it.dedup_ratio }
    fn field_cap(it: PoolStatus) -> Option<u64> { it.cap }
    fn field_truncated(it: PoolStatus) -> Option<Error> { it.truncated }
}

#[rustfmt::skip]
mod progress {
    use super::*;
    fn traits() where Progress: Debug + Default + Send + Sync {}
    fn bytes(it: &Progress) -> u64 { Progress::bytes(it) }
    fn total_bytes(it: &Progress) -> u64 { Progress::total_bytes(it) }
    fn files(it: &Progress) -> u64 { Progress::files(it) }
    fn cancel(it: &Progress) { Progress::cancel(it) }
}

#[rustfmt::skip]
mod property {
    use super::*;
    fn traits() where Property: Clone + Debug + PartialEq + Eq + FromStr + Display {}
    fn name(it: &Property) -> &str { Property::name(it) }
}

#[rustfmt::skip]
mod property_value {
    use super::*;
    fn traits() where PropertyValue: Clone + Debug + PartialEq {}
    fn variants(it: PropertyValue) { match it {
        PropertyValue::Absent => {}
        PropertyValue::Text(it) => is::<String>(it),
        PropertyValue::Bytes(it) => is::<u64>(it),
        PropertyValue::Number(it) => is::<u64>(it),
        PropertyValue::Time(it) => is::<i64>(it),
        PropertyValue::Ratio(it) => is::<f64>(it),
        PropertyValue::NoLimit => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod reader {
    use super::*;
    fn traits() where Reader: Send + Sync {}
    fn metadata(it: &Reader, path: impl AsRef<Path>) -> Result<Metadata> { Reader::metadata(it, path) }
    fn read_dir<'s>(it: &'s Reader, path: impl AsRef<Path>) -> Result<impl Iterator<Item = Result<DirEntry>> + 's> { Reader::read_dir(it, path) }
    fn read_link(it: &Reader, path: impl AsRef<Path>) -> Result<PathBuf> { Reader::read_link(it, path) }
    fn open<'s>(it: &'s Reader, path: impl AsRef<Path>) -> Result<File<'s>> { Reader::open(it, path) }
    fn blocks(it: &Reader, path: impl AsRef<Path>, visit: impl FnMut(Block) -> Result<()>) -> Result<()> { Reader::blocks(it, path, visit) }
    fn copy_out(it: &Reader, sources: &[PathBuf], destination: impl AsRef<Path>, copy: &mut Copier<'_>) -> Result<()> { Reader::copy_out(it, sources, destination, copy) }
    fn copy_to_stream(it: &Reader, path: impl AsRef<Path>, stream: &mut dyn Write, copy: &mut Copier<'_>) -> Result<()> { Reader::copy_to_stream(it, path, stream, copy) }
}

#[rustfmt::skip]
mod receive_options {
    use super::*;
    fn traits() where ReceiveOptions: Clone + Debug + Default {}
    fn field_force(it: ReceiveOptions) -> bool { it.force }
    fn field_resumable(it: ReceiveOptions) -> bool { it.resumable }
    fn field_settings(it: ReceiveOptions) -> Vec<Setting> { it.settings }
    fn field_excluded(it: ReceiveOptions) -> Vec<Property> { it.excluded }
}

#[rustfmt::skip]
mod recrypt_options {
    use super::*;
    fn traits() where RecryptOptions: Clone + Debug + Default {}
    fn field_inherit(it: RecryptOptions) -> bool { it.inherit }
    fn field_settings(it: RecryptOptions) -> Vec<Setting> { it.settings }
}

#[rustfmt::skip]
mod recrypt_plan {
    use super::*;
    fn traits() where RecryptPlan: Clone + Debug + Default {}
    fn field_datasets(it: RecryptPlan) -> Vec<DatasetName> { it.datasets }
    fn field_needs_own_key(it: RecryptPlan) -> bool { it.needs_own_key }
    fn field_parent(it: RecryptPlan) -> Option<DatasetName> { it.parent }
    fn field_new_key(it: RecryptPlan) -> Option<KeyRequest> { it.new_key }
    fn field_may_keep_secret(it: RecryptPlan) -> bool { it.may_keep_secret }
    fn field_lost_slots(it: RecryptPlan) -> usize { it.lost_slots }
    fn field_is_resumed(it: RecryptPlan) -> bool { it.is_resumed }
}

#[rustfmt::skip]
mod resilver_report {
    use super::*;
    fn traits() where ResilverReport: Debug + Default {}
    fn field_resilvered(it: ResilverReport) -> Vec<PathBuf> { it.resilvered }
    fn field_copied_bytes(it: ResilverReport) -> u64 { it.copied_bytes }
    fn field_lost_blocks(it: ResilverReport) -> u64 { it.lost_blocks }
    fn field_replaced(it: ResilverReport) -> Vec<PathBuf> { it.replaced }
}

#[rustfmt::skip]
mod resume_token {
    use super::*;
    fn traits() where ResumeToken: Clone + Debug + FromStr {}
    fn snapshot(it: &ResumeToken) -> &SnapshotName { ResumeToken::snapshot(it) }
}

#[rustfmt::skip]
mod scrub_options {
    use super::*;
    fn traits() where ScrubOptions: Clone + Copy + Debug + Default {}
    fn field_decrypt(it: ScrubOptions) -> bool { it.decrypt }
}

#[rustfmt::skip]
mod scrub_report {
    use super::*;
    fn traits() where ScrubReport: Debug + Default {}
    fn field_scanned_bytes(it: ScrubReport) -> u64 { it.scanned_bytes }
    fn field_repaired_bytes(it: ScrubReport) -> u64 { it.repaired_bytes }
    fn field_unrepaired_bytes(it: ScrubReport) -> u64 { it.unrepaired_bytes }
    fn field_recounted(it: ScrubReport) -> bool { it.recounted }
    fn field_damaged(it: ScrubReport) -> Vec<Damaged> { it.damaged }
    fn field_unlisted_blocks(it: ScrubReport) -> u64 { it.unlisted_blocks }
    fn field_locked(it: ScrubReport) -> Vec<String> { it.locked }
    fn field_unsaved(it: ScrubReport) -> Option<Error> { it.unsaved }
    fn has_damage(it: &ScrubReport) -> bool { ScrubReport::has_damage(it) }
}

#[rustfmt::skip]
mod scrub_summary {
    use super::*;
    fn traits() where ScrubSummary: Clone + Debug {}
    fn field_finished(it: ScrubSummary) -> i64 { it.finished }
    fn field_scanned_bytes(it: ScrubSummary) -> u64 { it.scanned_bytes }
    fn field_repaired_bytes(it: ScrubSummary) -> u64 { it.repaired_bytes }
    fn field_damaged_blocks(it: ScrubSummary) -> u64 { it.damaged_blocks }
    fn field_decrypted(it: ScrubSummary) -> bool { it.decrypted }
}

#[rustfmt::skip]
mod secret {
    use super::*;
    fn traits() where Secret: Clone + Debug + Send + Sync {}
    fn new(bytes: impl Into<Vec<u8>>) -> Secret { Secret::new(bytes) }
    fn recovery_key() -> (Secret, Zeroizing<String>) { Secret::recovery_key() }
    fn from_file(path: impl AsRef<Path>) -> Result<Secret> { Secret::from_file(path) }
    fn from_reader(reader: impl Read) -> io::Result<Secret> { Secret::from_reader(reader) }
    fn check(it: &Secret, format: KeyFormat) -> Result<()> { Secret::check(it, format) }
}

#[rustfmt::skip]
mod selection {
    use super::*;
    fn traits() where Selection: Clone + Copy + Debug + Default {}
    fn field_depth(it: Selection) -> usize { it.depth }
    fn field_datasets(it: Selection) -> bool { it.datasets }
    fn field_snapshots(it: Selection) -> bool { it.snapshots }
    fn field_bookmarks(it: Selection) -> bool { it.bookmarks }
}

#[rustfmt::skip]
mod send_options {
    use super::*;
    fn traits() where SendOptions: Clone + Debug + Default {}
    fn field_from(it: SendOptions) -> Option<Name> { it.from }
    fn field_intermediates(it: SendOptions) -> bool { it.intermediates }
    fn field_replicate(it: SendOptions) -> bool { it.replicate }
    fn field_properties(it: SendOptions) -> bool { it.properties }
}

#[rustfmt::skip]
mod setting {
    use super::*;
    fn traits() where Setting: Clone + Debug + PartialEq + Eq + FromStr + Display {}
}

#[rustfmt::skip]
mod severity {
    use super::*;
    fn traits() where Severity: Clone + Copy + Debug + PartialEq + Eq + PartialOrd + Ord {}
    fn variants(it: Severity) { match it {
        Severity::Failure => {}
        Severity::Key => {}
        Severity::Damage => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod slot_copy {
    use super::*;
    fn traits() where SlotCopy: Clone + Debug + PartialEq + Eq {}
    fn field_slot(it: SlotCopy) -> Option<u32> { it.slot }
    fn field_member(it: SlotCopy) -> PathBuf { it.member }
    fn field_member_offset(it: SlotCopy) -> u64 { it.member_offset }
    fn field_stored(it: SlotCopy) -> u64 { it.stored }
}

#[rustfmt::skip]
mod slot_state {
    use super::*;
    fn traits() where SlotState: Clone + Copy + Debug + PartialEq + Eq {}
    fn variants(it: SlotState) { match it {
        SlotState::Active => {}
        SlotState::Superseded => {}
        SlotState::Waiting => {}
        _ => {}
    } }
}

#[rustfmt::skip]
mod snapshot_selector {
    use super::*;
    fn traits() where SnapshotSelector: Clone + Debug + PartialEq + Eq {}
    fn variants(it: SnapshotSelector) { match it {
        SnapshotSelector::One(it) => is::<String>(it),
        SnapshotSelector::Range { first, last } => is::<(Option<String>, Option<String>)>((first, last)),
        _ => {}
    } }
}

#[rustfmt::skip]
mod source {
    use super::*;
    fn traits() where Source: Clone + Debug + PartialEq + Eq + Display {}
    fn variants(it: Source) { match it {
        Source::None => {}
        Source::Default => {}
        Source::Local => {}
        Source::Inherited(it) => is::<DatasetName>(it),
        _ => {}
    } }
}

#[rustfmt::skip]
mod transfer {
    use super::*;
    fn traits() where Transfer: Clone + Debug + PartialEq + Eq {}
    fn field_snapshot(it: Transfer) -> SnapshotName { it.snapshot }
    fn field_from(it: Transfer) -> Option<Name> { it.from }
    fn field_bytes(it: Transfer) -> u64 { it.bytes }
}

#[rustfmt::skip]
mod writer {
    use super::*;
    fn traits() where Writer: Send + Sync {}
    fn metadata(it: &Writer, path: impl AsRef<Path>) -> Result<Metadata> { Writer::metadata(it, path) }
    fn create_dir(it: &mut Writer, path: impl AsRef<Path>) -> Result<()> { Writer::create_dir(it, path) }
    fn create_dir_all(it: &mut Writer, path: impl AsRef<Path>) -> Result<()> { Writer::create_dir_all(it, path) }
    fn create<'s>(it: &'s mut Writer, path: impl AsRef<Path>) -> Result<FileWriter<'s>> { Writer::create(it, path) }
    fn open<'s>(it: &'s mut Writer, path: impl AsRef<Path>) -> Result<FileWriter<'s>> { Writer::open(it, path) }
    fn remove(it: &mut Writer, path: impl AsRef<Path>) -> Result<()> { Writer::remove(it, path) }
    fn remove_all(it: &mut Writer, path: impl AsRef<Path>) -> Result<()> { Writer::remove_all(it, path) }
    fn rename(it: &mut Writer, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> { Writer::rename(it, from, to) }
    fn copy_in(it: &mut Writer, sources: &[PathBuf], destination: impl AsRef<Path>, copy: &mut Copier<'_>) -> Result<()> { Writer::copy_in(it, sources, destination, copy) }
    fn copy_from_stream(it: &mut Writer, stream: &mut dyn Read, destination: impl AsRef<Path>, copy: &mut Copier<'_>) -> Result<()> { Writer::copy_from_stream(it, stream, destination, copy) }
    fn commit(it: Writer) -> Result<()> { Writer::commit(it) }
}

#[rustfmt::skip]
mod functions {
    use super::*;
    fn parse_size(text: &str) -> Option<u64> { cenote_store::parse_size(text) }
    fn format_size(bytes: u64) -> String { cenote_store::format_size(bytes) }
}
