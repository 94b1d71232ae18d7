//! The objects of a pool in a bucket, which another host then imports and uses.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use fastrand::Rng;

use super::exercise::Exercise;
use super::labels::forge_frame;
use super::specimen::store;
use super::{Choices, prepare};
use crate::crypto::ObjectSeal;
use crate::format::Wire;
use crate::format::bucket::{Child, Chore, FULL, Head, HeadEnvelope, Page};
use crate::sim::Verdict;
use crate::sim::bucket::{BUCKET_KEY, Machine, Site};
use crate::sim::model::ROOT;
use crate::sim::rig::noise;
use crate::{Pool, Secret};

const HEAD: &str = "head";

pub(super) type Objects = BTreeMap<String, Bytes>;

/// Those of a pool without a bucket key, and of one with.
static OBJECTS: LazyLock<[Objects; 2]> =
    LazyLock::new(|| [false, true].map(|is_keyed| prepare(|| objects(is_keyed))));

/// A server that answers every request.
pub(super) fn site(objects: Objects, is_keyed: bool) -> Arc<Site> {
    let site = Site::new(&mut Rng::with_seed(0), 1 << 20, is_keyed);
    let mut service = site.service.lock();
    (service.fault_percent, service.objects) = (0, objects);
    drop(service);
    site
}

/// Makes a pool with several segments, some of them partly dead.
pub(super) fn filled_pool(machine: &Machine) -> Verdict<Pool> {
    let (pool, rng) = (machine.create()?, &mut Rng::with_seed(0));
    for (path, snapshot) in [("file", None), ("shared", Some("1")), ("file", Some("2")), ("small", None)] {
        store(&pool, ROOT, path, &noise(rng, 20_000))?;
        snapshot.map(|short| pool.snapshot(&[format!("{ROOT}@{short}").parse()?], false, &[])).transpose()?;
    }
    Ok(pool)
}

fn objects(is_keyed: bool) -> Verdict<Objects> {
    let site = site(Objects::new(), is_keyed);
    filled_pool(&Machine::new(&site, "first"))?.release_bucket()?;
    Ok(site.service.lock().objects.clone())
}

/// A bucket in the hands of somebody who has its key, if it has one.
struct Forgery {
    objects: Objects,
    seal: ObjectSeal,
}

/// Mutates the page that `child` names or one beneath it, and makes its tags and `child` fit.
fn forge_page(choices: &mut Choices<'_>, forgery: &mut Forgery, child: &mut Child) {
    let key = child.name.to_string();
    let chunks = forgery.seal.object(&key, &child.name.salt);
    let Some(contents) = forgery.objects.get(&key).and_then(|it| chunks.open_whole(it.to_vec())) else {
        return;
    };
    let mut page = Page::decode(&contents).ok().filter(|_| choices.below(8) > 0);
    match &mut page {
        Some(Page::Index { index }) => forge_children(choices, forgery, &mut index.leaves),
        Some(Page::Extents { leaf }) if choices.one_in(4) => forge_list(choices, &mut leaf.segments),
        Some(Page::Extents { leaf }) => forge_list(choices, &mut leaf.extents),
        Some(Page::Segments { rows }) => forge_list(choices, rows),
        None => {}
    }
    let stored = chunks.seal_whole(&page.map_or_else(|| choices.mutate(&contents), |page| page.encode()));
    child.bytes = stored.len() as u32;
    forgery.objects.insert(key, stored.into());
}

pub(super) fn forge_list<T: Wire + Clone>(choices: &mut Choices<'_>, items: &mut Vec<T>) {
    choices.mutate_list(items, |choices, item| *item = choices.mutated(item));
}

fn forge_children(choices: &mut Choices<'_>, forgery: &mut Forgery, children: &mut Vec<Child>) {
    let at = choices.below(children.len());
    match children.get_mut(at) {
        Some(child) if choices.below(4) > 0 => forge_page(choices, forgery, child),
        _ => forge_list(choices, children),
    }
}

fn forge(choices: &mut Choices<'_>, forgery: &mut Forgery) -> Verdict<()> {
    let stored = forgery.objects.get(HEAD).ok_or("no head")?.clone();
    let envelope = HeadEnvelope::from_bytes(&stored).or(Err("no envelope"))?;
    let chunks = forgery.seal.object(HEAD, &envelope.salt);
    let contents = chunks.open_whole(envelope.chunks.to_vec()).ok_or("no head")?;
    let mut head = Head::from_bytes(&contents).or(Err("no head"))?;
    let kind = choices.below(16);
    match kind {
        0..4 => forge_children(choices, forgery, &mut head.extents),
        4..8 => forge_children(choices, forgery, &mut head.segments),
        8 | 9 => head = choices.mutated(&head),
        10 => forge_list(choices, &mut head.retired),
        11 => {
            head.chore =
                Some(choices.mutated(&Chore { through: head.serial, below: FULL, segments: vec![1, 2] }))
        }
        12 => {
            let fields =
                [&mut head.next_segment, &mut head.end, &mut head.stored_units, &mut head.live_units];
            fields.into_iter().nth(choices.below(4)).into_iter().for_each(|it| *it = choices.number(*it));
        }
        13 => {
            forgery.objects.insert(HEAD.into(), forge_frame(choices, &stored, false).into());
            return Ok(());
        }
        14 => {
            // Any object is cut short, or has another's contents.
            let objects = &mut forgery.objects;
            let (key, _) = objects.iter().nth(choices.below(objects.len())).ok_or("no object")?;
            let bytes = objects.values().nth(choices.below(objects.len())).ok_or("no object")?;
            let (key, bytes) = (key.clone(), bytes.slice(..bytes.len() - choices.below(bytes.len())));
            objects.insert(key, bytes);
            return Ok(());
        }
        _ => {}
    }
    let contents = if kind == 15 { forge_frame(choices, &contents, false) } else { head.to_bytes() };
    let envelope = HeadEnvelope { chunks: chunks.seal_whole(&contents).into(), ..envelope };
    forgery.objects.insert(HEAD.into(), envelope.to_bytes().into());
    Ok(())
}

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let choices = &mut Choices(input);
    let (kind, exercise) = (choices.below(8), Exercise::choose(choices));
    let (role, is_keyed) = (kind % 4, kind >= 4);
    let seal = if is_keyed { ObjectSeal::keyed(&Secret::new(BUCKET_KEY))? } else { ObjectSeal::PLAIN };
    let mut forgery = Forgery { objects: OBJECTS[usize::from(is_keyed)].clone(), seal };
    choices.repeat(4, |choices| forge(choices, &mut forgery))?;
    let machine = Machine::new(&site(forgery.objects, is_keyed), "second");
    let pool = machine.import(|options| (options.force, options.read_only) = (true, role == 3))?;
    use_pool(pool, &exercise, role)
}

/// Exercises a pool, and then does what `ending` chooses with its bucket.
pub(super) fn use_pool(pool: Pool, exercise: &Exercise, ending: usize) -> Verdict<()> {
    let outcome = exercise.run(&pool, ROOT);
    match ending {
        1 => pool.trim()?,
        2 => pool.release_bucket()?,
        _ => drop(pool.bucket_status()?),
    }
    outcome
}
