//! What each operation does to the model.

use std::collections::BTreeSet;

use super::files::{Edit, is_within, parent};
use super::keys::Secrets;
use super::model::{Legal, Model, Moment, Object, ROOT, dataset_of};
use super::operation::{BOOKMARK, HOLD_TAG, Operation};

/// The states that an operation leads through.
pub(super) struct Prediction {
    /// Those that it may commit on the way.
    pub steps: Vec<Legal>,
    /// Where it ends, unless the store must refuse it.
    pub outcome: Option<Model>,
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

/// Adds or removes a name. Doing either twice is refused.
fn toggle(names: &mut BTreeSet<String>, name: &str, is_placed: bool) -> Option<()> {
    require(if is_placed { names.insert(name.into()) } else { names.remove(name) })
}

impl Model {
    pub(super) fn predict(&self, operation: &Operation) -> Prediction {
        let (mut model, mut steps) = (self.clone(), Vec::new());
        let outcome = model.apply(operation, &mut steps).map(|()| model.without_deferred(&mut steps));
        Prediction { steps, outcome }
    }

    /// Destroys, one by one, the marked snapshots that nothing holds any more.
    fn without_deferred(mut self, steps: &mut Vec<Legal>) -> Self {
        for name in self.snapshots.clone() {
            let is_cloned = self.objects.values().any(|object| object.origin.as_ref() == Some(&name));
            if self.objects[&name].is_deferred && self.objects[&name].holds.is_empty() && !is_cloned {
                steps.push((&self).into());
                self.remove(&name);
            }
        }
        self
    }

    fn apply(&mut self, operation: &Operation, steps: &mut Vec<Legal>) -> Option<()> {
        match operation {
            Operation::Receive(delivery) => delivery.apply(self, steps),
            Operation::Recrypt(recrypt) => recrypt.apply(self),
            Operation::Key(change) => change.apply(self),
            Operation::AbortReceive { .. } => Some(()),
            Operation::Create { name, encryption } => {
                let above = self.objects.get(parent(name))?;
                let (is_encrypted, secrets) = match encryption {
                    None => (above.is_encrypted, above.secrets.clone()),
                    Some("off") => (false, Secrets::default()),
                    Some(_) => (true, Secrets::first()),
                };
                self.add(name, Object { is_encrypted, secrets, ..Object::default() })
            }
            Operation::Destroy { name, options } => {
                let (datasets, snapshots) = (self.subtree(name, true), self.snapshots_of(name));
                let is_alone = name != ROOT && datasets.len() == 1 && snapshots.is_empty();
                require(is_alone || options.recursive || options.dependents)?;
                let doomed = datasets.into_iter().filter(|name| name != ROOT).chain(snapshots);
                self.destroy(doomed.collect(), options.dependents, steps)
            }
            Operation::Rename { old, new } => {
                require(!self.objects.contains_key(new) && !is_within(new, old))?;
                let is_moved = |name: &str| name == old || is_within(dataset_of(name), old);
                self.rename(|name| is_moved(name).then(|| name.replacen(old, new, 1)));
                Some(())
            }
            Operation::Set { name, property, value } => {
                let properties = &mut self.objects.get_mut(name)?.properties;
                properties.remove(*property);
                properties.extend(value.clone().map(|value| (property.to_string(), value)));
                Some(())
            }
            Operation::Edit { name, edits } => {
                let lineage = std::iter::successors(Some(name.as_str()), |name| Some(parent(name)));
                let mut lineage = lineage.map_while(|name| self.objects.get(name));
                let read_only = lineage.find_map(|dataset| dataset.properties.get("readonly"));
                require(read_only.is_none_or(|value| value == "off"))?;
                edits.iter().try_for_each(|edit| {
                    if let Edit::RemoveAll(top) = edit {
                        steps
                            .push(Legal { model: self.clone(), removing: Some((name.clone(), top.clone())) });
                    }
                    edit.predict(&mut self.objects.get_mut(name)?.files).map(|()| steps.push((&*self).into()))
                })
            }
            Operation::Snapshot { name, recursive } => {
                let (top, short) = name.split_once('@')?;
                self.subtree(top, *recursive).iter().try_for_each(|dataset| {
                    let (name, files) = (format!("{dataset}@{short}"), self.objects[dataset].files.clone());
                    let moment = Moment(self.objects.values().map(|object| object.moment.0).max()? + 1);
                    self.add(&name, Object { files, moment, ..Object::default() })
                        .map(|()| self.snapshots.push(name))
                })
            }
            Operation::DestroySnapshots { first, last, dependents } => {
                let (top, mut doomed) = (dataset_of(first), BTreeSet::new());
                for dataset in self.subtree(top, *dependents) {
                    let all = self.snapshots_of(&dataset);
                    let find =
                        |end: &str| all.iter().position(|name| name[dataset.len()..] == end[top.len()..]);
                    let range = find(first).zip(find(last)).and_then(|(first, last)| all.get(first..=last));
                    doomed.extend(range.unwrap_or_default().iter().cloned());
                }
                require(!doomed.is_empty())?;
                self.destroy(doomed, *dependents, steps)
            }
            Operation::Rollback { name, options } => {
                let all = self.snapshots_of(dataset_of(name));
                let later: BTreeSet<_> = all.into_iter().skip_while(|other| other != name).skip(1).collect();
                let moment = self.objects.get(name)?.moment;
                let dataset = self.objects.get_mut(dataset_of(name))?;
                let loses_bookmark = dataset.moment.0 > moment.0 && dataset.bookmarks.remove(BOOKMARK);
                require((later.is_empty() && !loses_bookmark) || options.recursive || options.dependents)?;
                self.destroy(later, options.dependents, steps)?;
                let files = self.objects.get(name)?.files.clone();
                self.objects.get_mut(dataset_of(name)).map(|dataset| dataset.files = files)
            }
            Operation::Clone { origin, name } => {
                let files = self.objects.get(origin)?.files.clone();
                let Object { is_encrypted, secrets, .. } = self.objects[dataset_of(origin)].clone();
                self.add(
                    name,
                    Object {
                        files,
                        is_encrypted,
                        secrets,
                        origin: Some(origin.clone()),
                        ..Object::default()
                    },
                )
            }
            Operation::Scrub => Some(()),
            Operation::DeferDestroy { name } => self.objects.get_mut(name).map(|it| it.is_deferred = true),
            Operation::RenameSnapshots { old, short } => {
                let (top, before) = old.split_once('@')?;
                let new_name = |name: &str| {
                    let (dataset, own) = name.split_once('@')?;
                    (own == before && is_within(dataset, top)).then(|| format!("{dataset}@{short}"))
                };
                require(
                    self.snapshots
                        .iter()
                        .filter_map(|name| new_name(name))
                        .all(|new| !self.objects.contains_key(&new)),
                )?;
                self.rename(new_name);
                Some(())
            }
            Operation::Promote { name } => self.promote(name),
            Operation::Hold { name, is_placed } => {
                toggle(&mut self.objects.get_mut(name)?.holds, HOLD_TAG, *is_placed)
            }
            Operation::Bookmark { snapshot, is_placed } => {
                let moment = self.objects.get(snapshot)?.moment;
                let dataset = self.objects.get_mut(dataset_of(snapshot))?;
                dataset.moment = moment;
                toggle(&mut dataset.bookmarks, BOOKMARK, *is_placed)
            }
        }
    }

    fn add(&mut self, name: &str, object: Object) -> Option<()> {
        require(self.objects.insert(name.into(), object).is_none())
    }

    /// Whole datasets go at once, and then the other snapshots, newest first.
    fn destroy(
        &mut self,
        mut doomed: BTreeSet<String>,
        dependents: bool,
        steps: &mut Vec<Legal>,
    ) -> Option<()> {
        loop {
            let mut spared = self.objects.iter().filter(|(name, _)| !doomed.contains(*name));
            let is_owned = |name: &str| doomed.contains(dataset_of(name)) || doomed.contains(parent(name));
            let is_clone = |object: &Object| object.origin.as_ref().is_some_and(|name| doomed.contains(name));
            let Some((name, _)) = spared.find(|(name, object)| is_owned(name) || is_clone(object)) else {
                break;
            };
            require(is_owned(name) || (dependents && name != ROOT))?;
            doomed.insert(name.clone());
        }
        require(doomed.iter().all(|name| self.objects[name].holds.is_empty()))?;
        doomed.iter().filter(|name| doomed.contains(dataset_of(name))).for_each(|name| self.remove(name));
        steps.push((&*self).into());
        for name in self.snapshots.clone().iter().rev().filter(|name| doomed.contains(*name)) {
            self.remove(name);
            steps.push((&*self).into());
        }
        Some(())
    }

    fn promote(&mut self, clone: &str) -> Option<()> {
        let pivot = self.objects.get(clone)?.origin.clone()?;
        let source = dataset_of(&pivot);
        let mut moved = self.snapshots_of(source);
        moved.truncate(moved.iter().position(|name| *name == pivot)? + 1);
        let new_name = |name: &str| name.replacen(source, clone, 1);
        require(moved.iter().all(|name| !self.objects.contains_key(&new_name(name))))?;
        let older = self.objects.get_mut(source)?.origin.replace(pivot.clone());
        self.objects.get_mut(clone)?.origin = older;
        self.rename(|name| moved.iter().any(|moved| moved == name).then(|| new_name(name)));
        Some(())
    }
}
