//! Labels, root records, the commit marker and the notes, on any of a pool's members.

use super::Choices;
use super::exercise::Exercise;
use super::specimen::{DATASETS, SPECIMENS};
use crate::format::feature::Feature;
use crate::format::geometry::{
    NOTES_UNITS, RING_SLOTS, label_offsets, marker_offset, notes_offset, root_offsets,
};
use crate::format::ids::Generation;
use crate::format::label::Label;
use crate::format::members::{Note, Notes};
use crate::format::root::Root;
use crate::format::{UNIT, Wire, bytes_in};
use crate::sim::Verdict;
use crate::sim::image::Image;

/// A frame's CRC is at 8, and covers all from here on.
const CHECKED_FROM: usize = 12;

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let choices = &mut Choices(input);
    let mut specimen = (**choices.pick(&SPECIMENS)).clone();
    let (dataset, exercise) = (choices.pick(&DATASETS), Exercise::choose(choices));
    choices.repeat(4, |choices| forge_label_or_root(choices, &mut specimen.0))?;
    if specimen.0.len() > 1 && input.first() > Some(&191) {
        specimen.0.pop();
    }
    exercise.run(&specimen.open()?.pool, dataset)
}

/// Mutates the version, features and body of a frame, and gives it the CRC of its new contents.
pub(super) fn forge_frame(choices: &mut Choices<'_>, frame: &[u8], is_padded: bool) -> Vec<u8> {
    // A body may end in a few zeros.
    let used = frame.len().min(frame.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 16);
    let mut rest = choices.mutate(frame.get(CHECKED_FROM..used).unwrap_or_default());
    if is_padded {
        rest.resize(frame.len() - CHECKED_FROM, 0);
    }
    [&frame[..8], &crc32fast::hash(&rest).to_le_bytes(), &rest].concat()
}

/// The newest root that a member has.
pub(super) fn newest_root(image: &Image) -> Verdict<Root> {
    let slots = (0..RING_SLOTS).map(|slot| image.unit(root_offsets(Generation(slot))[0] / UNIT as u64));
    Ok(slots.flat_map(|unit| Root::from_unit(unit)).max_by_key(|root| root.generation).ok_or("no root")?)
}

pub(super) fn write_root(images: &mut [Image], root: &Root) -> Verdict<()> {
    let unit = root.to_unit().ok_or("the root is too large")?;
    images.iter_mut().for_each(|image| image.overwrite(&root_offsets(root.generation), &unit));
    Ok(())
}

/// Gives a root one of the features that have data, with a mutation of valid data.
fn add_feature(choices: &mut Choices<'_>, root: &mut Root, label: &Label) {
    let members = vec![choices.pick(&root.members).member].encode();
    let (name, data) = match choices.below(4) {
        0 => ("offline", members),
        1 => ("resilver", [members, root.txg.encode(), vec![90]].concat()),
        // One entry, for inode 2 of the root dataset.
        2 => ("losses", vec![1, 1, 1, 2, 1, 0]),
        _ => {
            root.add_group(choices.mutated(&label.geometry), choices.mutated(&root.space));
            let column = label.geometry.layout.columns;
            return root.members.last_mut().into_iter().for_each(|entry| entry.column = column);
        }
    };
    let data = if choices.one_in(2) { choices.mutate(&data) } else { data };
    root.write_features.all.push(Feature { name: name.into(), data: data.into() });
}

/// Makes one forgery, on all members or on one.
pub(in crate::sim) fn forge_label_or_root(choices: &mut Choices<'_>, images: &mut [Image]) -> Verdict<()> {
    let only = choices.below(3 * images.len()).checked_sub(2 * images.len());
    let images = if let Some(at) = only { &mut images[at..=at] } else { images };
    let (mut root, label) =
        (newest_root(&images[0])?, Label::from_unit(images[0].unit(0)).or(Err("no label"))?);
    let mut forge = |choices: &mut Choices<'_>, offsets: &[u64]| {
        // Each member gets the same change to its own frame.
        let start = choices.0;
        for image in images.iter_mut() {
            choices.0 = start;
            image.overwrite(offsets, &forge_frame(choices, image.unit(offsets[0] / UNIT as u64), true));
        }
        Ok(())
    };
    match choices.below(16) {
        0 | 1 => return forge(choices, &label_offsets()),
        2 => return forge(choices, &[marker_offset()]),
        3 => return forge(choices, &root_offsets(root.generation)),
        4 => return forge(choices, &root_offsets(Generation(root.generation.0 + 3))),
        5 => {
            let note =
                Note { member: label.member, path: b"member".as_slice().into(), errors: Default::default() };
            let notes = Notes { pool: label.pool, revision: Generation(9), members: vec![note] }.to_units();
            for (at, unit) in (0..NOTES_UNITS).zip(forge_frame(choices, &notes, true).chunks(UNIT)) {
                images.iter_mut().for_each(|image| image.overwrite(&[notes_offset() + bytes_in(at)], unit));
            }
            return Ok(());
        }
        6 | 7 => add_feature(choices, &mut root, &label),
        8 | 9 => choices.mutate_list(&mut root.members, |choices, entry| *entry = choices.mutated(entry)),
        10 => root
            .members
            .iter_mut()
            .take(1)
            .for_each(|entry| entry.lacks_from = Some(choices.mutated(&root.txg))),
        11 => root.space = choices.mutated(&root.space),
        12 => (root.txg, root.needs_recount) = (choices.mutated(&root.txg), choices.one_in(2)),
        13 => root.size = Some(choices.number(8 << 20)),
        14 => root.generation = choices.mutated(&root.generation),
        _ => root = choices.mutated(&root),
    }
    write_root(images, &root)
}
