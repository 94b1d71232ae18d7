//! What a pool should hold, and reading the same out of a real one.

use std::collections::{BTreeMap, BTreeSet};

use super::files::{Files, is_within, read_all};
use super::keys::{Secrets, try_secrets};
use crate::{Error, Name, Pool, Property, PropertyValue, Reader, Result, Secret, Selection, Source};

pub(super) const ROOT: &str = "tank";

/// The properties whose local and received values are compared.
const PROPERTIES: [&str; 9] = [
    "sim:note",
    "compression",
    "dedup",
    "copies",
    "readonly",
    "quota",
    "refquota",
    "reservation",
    "refreservation",
];

/// The first secret of every encryption root.
pub(super) fn secret() -> Secret {
    Secret::new([7; 32])
}

/// A dataset, snapshot or bookmark, as a user sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Object {
    pub files: Files,
    pub properties: BTreeMap<String, String>,
    /// The received properties that are in force.
    pub received: BTreeMap<String, String>,
    /// Whether a snapshot is to be destroyed once it has neither hold nor clone.
    pub is_deferred: bool,
    pub is_encrypted: bool,
    pub secrets: Secrets,
    pub origin: Option<String>,
    pub holds: BTreeSet<String>,
    pub bookmarks: BTreeSet<String>,
    /// A snapshot's moment, or that of a dataset's bookmark.
    pub moment: Moment,
}

/// A point in the order of snapshots. Only that order can be predicted, so all moments compare equal.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(super) struct Moment(pub u64);

impl PartialEq for Moment {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// Everything in a pool.
#[derive(Clone, Debug, Default)]
pub(super) struct Model {
    /// Datasets and snapshots, by full name.
    pub objects: BTreeMap<String, Object>,
    /// The names of all snapshots. Those of one dataset are in order of age.
    pub snapshots: Vec<String>,
}

/// The dataset that a name is, or belongs to.
pub(super) fn dataset_of(name: &str) -> &str {
    name.split_once('@').map_or(name, |(dataset, _)| dataset)
}

/// Opens a reader, and unlocks its dataset if need be.
pub(super) fn open_reader(pool: &Pool, name: &Name) -> Result<Reader> {
    match pool.read(name) {
        Err(Error::KeyUnavailable { .. }) => try_secrets(pool, name.dataset()).and_then(|_| pool.read(name)),
        reader => reader,
    }
}

impl Model {
    /// Reads a whole pool through its public interface.
    pub(super) fn observe(pool: &Pool) -> Result<Self> {
        let everything = Selection { depth: usize::MAX, datasets: true, snapshots: true, bookmarks: true };
        let properties = PROPERTIES.iter().map(|name| name.parse()).collect::<Result<Vec<Property>>>()?;
        let (origin, cipher): (Property, Property) = ("origin".parse()?, "cipher".parse()?);
        let txg: Property = "createtxg".parse()?;
        let mut model = Self::default();
        pool.list(&[pool.name().clone().into()], &everything, |entry| {
            let mut object = Object::default();
            let moment = match entry.get(&txg)?.0 {
                PropertyValue::Number(txg) => Moment(txg),
                _ => Moment::default(),
            };
            match entry.name() {
                Name::Bookmark(name) => {
                    let dataset = model.objects.entry(name.dataset().to_string()).or_default();
                    dataset.bookmarks.insert(name.short().into());
                    dataset.moment = moment;
                    return Ok(());
                }
                Name::Snapshot(name) => {
                    object.holds = pool.holds(name)?.into_iter().map(|hold| hold.tag).collect();
                    object.is_deferred =
                        entry.get(&"defer_destroy".parse()?)?.0 == PropertyValue::Text("on".into());
                    object.moment = moment;
                    model.snapshots.push(name.to_string());
                }
                Name::Dataset(_) => {
                    for property in &properties {
                        let (value, source) = entry.get(property)?;
                        let layer = match source {
                            Source::Local => &mut object.properties,
                            Source::Received => &mut object.received,
                            _ => continue,
                        };
                        match value {
                            PropertyValue::Text(text) => layer.insert(property.to_string(), text),
                            PropertyValue::Bytes(bytes) | PropertyValue::Number(bytes) => {
                                layer.insert(property.to_string(), bytes.to_string())
                            }
                            _ => continue,
                        };
                    }
                    if let (PropertyValue::Text(name), _) = entry.get(&origin)? {
                        object.origin = Some(name);
                    }
                    object.is_encrypted = entry.get(&cipher)?.0 != PropertyValue::Absent;
                    let secrets = object.is_encrypted.then(|| try_secrets(pool, entry.name().dataset()));
                    object.secrets = Secrets(secrets.transpose()?);
                }
            }
            object.files = read_all(&open_reader(pool, entry.name())?)?;
            model.objects.insert(entry.name().to_string(), object);
            Ok(())
        })?;
        Ok(model)
    }

    pub(super) fn datasets(&self) -> impl Iterator<Item = &String> {
        self.objects.keys().filter(|name| !name.contains('@'))
    }

    /// A dataset and, if `recursive`, its descendants.
    pub(super) fn subtree(&self, top: &str, recursive: bool) -> Vec<String> {
        self.datasets().filter(|name| *name == top || (recursive && is_within(name, top))).cloned().collect()
    }

    /// A dataset's snapshots, oldest first.
    pub(super) fn snapshots_of(&self, dataset: &str) -> Vec<String> {
        self.snapshots.iter().filter(|name| dataset_of(name) == dataset).cloned().collect()
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.objects.remove(name);
        self.snapshots.retain(|snapshot| snapshot != name);
    }

    /// Renames objects wherever they are named.
    pub(super) fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        let rename = |name: &mut String| *name = new_name(name).unwrap_or_else(|| name.clone());
        self.snapshots.iter_mut().for_each(rename);
        for (mut name, mut object) in std::mem::take(&mut self.objects) {
            rename(&mut name);
            object.origin.iter_mut().for_each(rename);
            self.objects.insert(name, object);
        }
    }

    /// The first thing that tells two pools apart.
    pub(super) fn difference(&self, found: &Self) -> Option<String> {
        let mut names = self.objects.keys().chain(found.objects.keys());
        if let Some(name) = names.find(|name| self.objects.get(*name) != found.objects.get(*name)) {
            let [expected, found] = [self, found].map(|model| model.objects.get(name));
            return Some(format!("{name} should be {expected:?}, and is {found:?}"));
        }
        let disordered = self.datasets().find(|name| self.snapshots_of(name) != found.snapshots_of(name))?;
        Some(format!("the snapshots of {disordered} are out of order"))
    }
}

/// A state that a pool may be found in.
#[derive(Clone, Debug)]
pub(super) struct Legal {
    pub model: Model,
    /// A dataset, and a directory in it of which any part may be gone already.
    pub removing: Option<(String, String)>,
}

impl From<&Model> for Legal {
    fn from(model: &Model) -> Self {
        Self { model: model.clone(), removing: None }
    }
}

impl Legal {
    /// The model to go on with, if `found` is this state.
    pub(super) fn admit(&self, found: &Model) -> Option<Model> {
        let is_same = |model: &Model| model.objects == found.objects && model.difference(found).is_none();
        let Some((dataset, top)) = &self.removing else {
            return is_same(&self.model).then(|| self.model.clone());
        };
        let (mut model, left) = (self.model.clone(), &found.objects.get(dataset)?.files);
        model
            .objects
            .get_mut(dataset)?
            .files
            .retain(|path, _| !is_within(path, top) || left.contains_key(path));
        is_same(&model).then_some(model)
    }
}
