//! Working out what a `recrypt` has to do, and whether it can be done.

use super::members::{self, Member};
use crate::dataset::catalog::Catalog;
use crate::dataset::create::{Choice, KeyChoice};
use crate::dataset::property::{Native, Property, value_of};
use crate::dataset::{accounting, fips, keyring, rebuild};
use crate::format::Mode;
use crate::format::catalog::Encryption;
use crate::format::ids::{KeyId, ObjectId};
use crate::format::recrypt::{Goal, Recrypt, Rekey, Stage};
use crate::format::root::Root;
use crate::format::slot::KeyFormat;
use crate::txn::Store;
use crate::{Condition, DatasetName, Error, KeyLocation, KeyRequest, Result, Setting, format_size};

/// What a dataset is to become. With none of these, an encrypted one gets a fresh master key.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RecryptOptions {
    /// Take the parent's key.
    pub inherit: bool,
    /// `encryption`, `fips`, and the key properties of a new encryption root. If only the
    /// cipher of an encrypted dataset changes, it keeps its master key and its slots.
    pub settings: Vec<Setting>,
}

/// The keys that a `recrypt` needs. The caller obtains them first, so that no prompt holds up other writers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RecryptPlan {
    /// The datasets that change.
    pub datasets: Vec<DatasetName>,
    /// Whether the dataset is encrypted now, and must be unlocked.
    pub needs_own_key: bool,
    /// The parent, if its key is to be used, and must be unlocked.
    pub parent: Option<DatasetName>,
    /// The secret of the new master key, if there is one.
    pub new_key: Option<KeyRequest>,
    /// Whether nothing was said about that secret, so that the present one will do.
    pub may_keep_secret: bool,
    /// How many slots of the old key will have no counterpart under the new one.
    pub lost_slots: usize,
    /// Whether it goes on with a job that was cut short, whose new secret it needs again.
    pub is_resumed: bool,
}

/// What there is to do.
pub(crate) enum Course {
    /// Begin converting. If there is a `choice`, the new key in `goal` is yet to be made.
    Start {
        goal: Goal,
        choice: Option<KeyChoice>,
    },
    Resume {
        goal: Goal,
    },
    /// The conversion is over, and only the old blocks are left to erase.
    Erase,
}

pub(crate) struct Plan {
    pub top: ObjectId,
    pub course: Course,
    pub summary: RecryptPlan,
}

impl RecryptOptions {
    /// The options as they would be typed.
    pub(crate) fn spell(&self) -> String {
        let settings: String = self.settings.iter().map(|setting| format!("-o {setting} ")).collect();
        format!("{}{settings}", if self.inherit { "-i " } else { "" })
    }

    fn is_empty(&self) -> bool {
        !self.inherit && self.settings.is_empty()
    }

    fn names_cipher(&self) -> bool {
        self.settings.iter().any(|setting| setting.native() == Some(Native::Encryption))
    }

    fn key_setting(&self) -> Option<&Setting> {
        self.settings.iter().find(|setting| !setting.names_suite())
    }
}

impl Goal {
    /// Whether two commands ask for the same. A fresh key is not known until it is made.
    fn is_like(&self, other: &Self) -> bool {
        let essence = |goal: &Self| (goal.rekey, goal.encryption.map(|it| it.suite), goal.location.clone());
        essence(self) == essence(other)
    }
}

/// The goal of joining the parent's encryption root.
fn join(catalog: Catalog<'_>, top: &Member, options: &RecryptOptions) -> Result<Goal> {
    if let Some(setting) = options.key_setting() {
        return Err(setting.property.invalid(Condition::KeySettingWithInherit.text()));
    }
    let above = top.record.parent.map(|id| catalog.dataset(id)).transpose()?.and_then(|it| it.encryption);
    let no_key = Condition::NoEncryptedParent.text();
    let above = above.ok_or_else(|| Error::refused(&top.name, no_key))?;
    let (own, new) = (fips::mode_of(top.record.encryption), above.suite.mode());
    match (value_of(&options.settings, Native::Fips), own, new) {
        (Some("on"), _, Mode::Standard) | (Some("off"), _, Mode::Fips) => {
            return Err(Property::from(Native::Fips).invalid(Condition::FipsUnlikeParent.text()));
        }
        (None, Mode::Fips, Mode::Standard) => {
            let reason = Condition::LeavesFips.text();
            return Err(Error::refused(&top.name, reason));
        }
        _ => {}
    }
    let Choice::Inherit(encryption) = Choice::new(Some(above), &options.settings)? else {
        return Err(Error::refused(&top.name, Condition::PlainWithInherit.text()));
    };
    let essence = |it: Encryption| (it.key, it.suite, it.root);
    if top.record.encryption.map(essence) == Some(essence(encryption)) {
        return Err(Error::refused(&top.name, "it has its parent's key and cipher already"));
    }
    Ok(Goal {
        encryption: Some(encryption),
        rekey: Rekey::Join,
        is_local: options.names_cipher(),
        location: None,
    })
}

/// The goal that options come to, and the slot of its new key.
fn choose(catalog: Catalog<'_>, top: &Member, options: &RecryptOptions) -> Result<(Goal, Option<KeyChoice>)> {
    if let Some(setting) = options.settings.iter().find(|setting| !setting.is_about_keys()) {
        return Err(setting.property.invalid("is not a property of encryption; use set"));
    } else if options.inherit {
        return Ok((join(catalog, top, options)?, None));
    }
    let old = top.record.encryption;
    let goal = |encryption, rekey, location| Goal { encryption, rekey, is_local: true, location };
    // A new child of the dataset as it is would be encrypted in the same way, but for a fresh key.
    let (suite, is_default) = match Choice::new(old, &options.settings)? {
        Choice::Plain if old.is_some() => return Ok((goal(None, Rekey::Fresh, None), None)),
        Choice::Plain => {
            return Err(Error::refused(&top.name, Condition::NothingToRecrypt.text()));
        }
        Choice::Inherit(new) if old.is_some_and(|old| old.suite != new.suite) => {
            return Ok((goal(Some(new), Rekey::Keep, None), None));
        }
        Choice::Inherit(Encryption { suite, is_default, .. }) | Choice::NewRoot { suite, is_default, .. } => {
            (suite, is_default)
        }
    };
    let is_root = catalog.encryption_root(top.id, &top.record)? == Some(top.id);
    // A key that is loaded may have lost its slots.
    let sets = old.filter(|_| is_root).map(|old| keyring::current_sets(catalog, old.key)).transpose()?;
    let slots = sets.iter().flat_map(|sets| sets.slots().unwrap_or_default());
    let first = slots.map(|slot| &slot.header).find(|header| header.format != KeyFormat::Recovery);
    let mut choice = KeyChoice::new(&options.settings, suite.mode(), first)?;
    if is_root && options.key_setting().is_none() {
        choice.location = catalog.local_property(top.id, Native::KeyLocation.definition().name)?;
    }
    let encryption = Encryption { key: KeyId::default(), suite, is_default, root: top.id };
    Ok((goal(Some(encryption), Rekey::Fresh, choice.location.clone()), Some(choice)))
}

/// What a command is to do when it finds that `job` was cut short while converting.
fn resume(catalog: Catalog<'_>, top: &Member, options: &RecryptOptions, job: Recrypt) -> Result<Course> {
    // Whoever can write the pool can edit the stored job, so decrypting, or leaving FIPS mode, must be
    // asked for by the command itself.
    let [old, new] = [top.record.encryption, job.goal.encryption].map(fips::mode_of);
    let is_meant = match options.is_empty() {
        true => job.goal.encryption.is_some() && (old, new) != (Mode::Fips, Mode::Standard),
        false => choose(catalog, top, options)?.0.is_like(&job.goal),
    };
    let name = &top.name;
    let reason = Condition::RecryptUnfinished.with(&[&name]);
    if is_meant { Ok(Course::Resume { goal: job.goal }) } else { Err(Error::refused(name, reason)) }
}

fn check_space(store: &Store, root: &Root, catalog: Catalog<'_>, members: &[Member]) -> Result<()> {
    /// For the commits, and the pool's own trees.
    const MARGIN_BYTES: u64 = 128 << 10;
    let (all, done) = members::charges(catalog, members)?;
    let reserved = accounting::reserved_by_others(&catalog.lineage(members[0].id)?)
        .saturating_add(crate::dataset::log::promised(catalog, |id| id != members[0].id)?);
    let free = accounting::capacity(&store.vdev, root).1.saturating_sub(reserved);
    let with_margin = |bytes: u64| bytes.saturating_add(bytes / 64 + MARGIN_BYTES);
    let mut needed = all.saturating_sub(done);
    if with_margin(needed) > free && root.sharing.counts.is_some() {
        let shared = members::shared_bytes(catalog, &store.sharing_table(&root.sharing), members)?;
        needed = needed.saturating_sub(shared);
    }
    // A hidden snapshot holds what a volume has written, and its reservation must then cover that again.
    let written =
        |it: &Member| it.record.refreservation.map_or(0, |own| own.bytes - it.record.unused_refreservation());
    let needed = members.iter().map(written).fold(needed, u64::saturating_add);
    if with_margin(needed) <= free {
        return Ok(());
    }
    let (needed, free) = (format_size(with_margin(needed)), format_size(free));
    let reason = format!(
        "out of space: the second copy needs {needed}, and {free} is free; free some, or raise the pool's size"
    );
    Err(Error::refused(&members[0].name, reason))
}

impl Plan {
    pub(crate) fn new(
        store: &Store,
        root: &Root,
        catalog: Catalog<'_>,
        name: &DatasetName,
        options: &RecryptOptions,
    ) -> Result<Self> {
        let top = catalog.find(name)?;
        let members = members::find(catalog, top)?;
        let is_same = |job: &Recrypt| {
            job.options.as_ref().is_some_and(|it| options.is_empty() || *it == options.spell())
        };
        let course = match rebuild::job(catalog, top)? {
            Some(job) if job.stage == Stage::Converting => resume(catalog, &members[0], options, job)?,
            Some(job) if is_same(&job) => {
                let summary = RecryptPlan { is_resumed: true, ..Default::default() };
                return Ok(Self { top, course: Course::Erase, summary });
            }
            _ => {
                choose(catalog, &members[0], options).map(|(goal, choice)| Course::Start { goal, choice })?
            }
        };
        members::check(catalog, top, &members)?;
        if let Course::Start { goal, .. } | Course::Resume { goal } = &course {
            members::check_mode(catalog, &members, goal)?;
        }
        members::check_unmounted(store, catalog, &members)?;
        check_space(store, root, catalog, &members)?;
        let summary = summarise(catalog, &members, &course, options)?;
        Ok(Self { top, course, summary })
    }
}

fn summarise(
    catalog: Catalog<'_>,
    members: &[Member],
    course: &Course,
    options: &RecryptOptions,
) -> Result<RecryptPlan> {
    let Member { id, name, record, .. } = &members[0];
    let (Course::Start { goal, .. } | Course::Resume { goal }) = course else {
        return Ok(RecryptPlan::default());
    };
    let new_key = match (course, goal.encryption.filter(|_| goal.rekey == Rekey::Fresh)) {
        (Course::Start { choice, .. }, _) => choice.as_ref().map(|choice| choice.request(name)),
        (_, Some(new)) => {
            let format = keyring::current_sets(catalog, new.key)?.slots()?[0].header.format;
            let location = KeyLocation::from_property(goal.location.as_deref());
            Some(KeyRequest {
                root: name.clone(),
                format,
                accepted: vec![format],
                location,
                mode: new.suite.mode(),
            })
        }
        (_, None) => None,
    };
    let is_root = catalog.encryption_root(*id, record)? == Some(*id);
    let old = record.encryption.filter(|_| is_root && new_key.is_some());
    let old = old.map(|old| keyring::current_sets(catalog, old.key)).transpose()?;
    Ok(RecryptPlan {
        datasets: members.iter().map(|member| member.name.clone()).collect(),
        needs_own_key: record.encryption.is_some(),
        parent: name.parent().filter(|_| goal.rekey == Rekey::Join),
        may_keep_secret: old.is_some() && options.key_setting().is_none(),
        lost_slots: old.and_then(|sets| Some(sets.slots().ok()?.len() - 1)).unwrap_or(0),
        is_resumed: matches!(course, Course::Resume { .. }),
        new_key,
    })
}
