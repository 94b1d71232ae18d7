//! The intent logs that a crash has left: their frames, and the edits in those.

use super::Choices;
use super::exercise::Exercise;
use super::specimen::{LOGGED, SPECIMENS};
use crate::dataset::log;
use crate::format::log::{Edit, Frame, Link, PREFIX_BYTES};
use crate::format::{UNIT, Wire, padded};
use crate::sim::Verdict;
use crate::sim::keys::try_secrets;
use crate::sim::model::open_reader;
use crate::txn::{LogCursor, Next};

pub(super) fn run(input: &[u8]) -> Verdict<()> {
    let choices = &mut Choices(input);
    let running = choices.pick(&SPECIMENS).open()?;
    let (name, exercise) = (choices.pick(&LOGGED), Exercise::choose(choices));
    let (pool, vdev) = (&running.pool, &running.pool.store.vdev);
    let _ = try_secrets(pool, &name.parse()?);
    let (log, base, seal) = pool.inspect(|catalog, _| {
        let id = catalog.find(&name.parse()?)?;
        Ok((log::of(catalog, id)?, catalog.dataset(id)?.version.root, pool.unsealed(catalog, id)?.seal))
    })?;
    let log = log.expect("the specimen has a log");
    let start = LogCursor::new(vdev.clone(), &log, &base);

    // Each frame is a list of encoded edits.
    let (mut cursor, mut frames) = (start.clone(), Vec::new());
    while let Next::Edits(bytes) = cursor.next(&seal)? {
        let mut rest = &bytes[..];
        frames.push(Vec::from_iter(
            std::iter::from_fn(|| Edit::take(&mut rest).ok()).map(|edit| edit.encode()),
        ));
    }
    assert!(!frames.is_empty(), "the specimen's log is empty");
    let forges_framing = choices.one_in(8);
    choices.repeat(if forges_framing { 0 } else { 6 }, |choices| -> Verdict<()> {
        choices.mutate_list(&mut frames, |choices, edits| choices.mutate_list(edits, forge_edit));
        Ok(())
    })?;
    let mut cursor = start;
    for edits in frames.iter().map(|edits| edits.concat()).filter(|edits| !edits.is_empty()) {
        cursor.append(&seal, edits)?;
    }

    if forges_framing {
        let (base_tag, base_birth) = (base.portable.tag, base.birth());
        let link = Link { log: log.guid, base_tag, base_birth, sequence: 0, previous: [0; 16] };
        let mut units = vec![0; 8 * UNIT];
        vdev.read_mirrored(&log.area, 0, 0, &mut units)?;
        units.truncate(padded(Frame::stored_bytes(&units).ok_or("no frame")?));
        forge_framing(choices, &link, &mut units);
        vdev.write_mirrored(&log.area, 0, &units)?;
    }
    let pool = running.freeze().open()?.pool;
    let replayed = open_reader(&pool, &name.parse()?).map(drop);
    exercise.run(&pool, name).and(Ok(replayed?))
}

/// Mutates an edit's key and numbers, or the value that it puts.
fn forge_edit(choices: &mut Choices<'_>, edit: &mut Vec<u8>) {
    *edit = match Edit::decode(edit) {
        Ok(Edit::Put { key, value }) if choices.below(4) > 0 => {
            Edit::Put { key, value: choices.mutate(&value).into() }.encode()
        }
        _ => {
            let (start, rest) = edit.split_at(edit.len().min(16));
            [&choices.mutate(start), rest].concat()
        }
    };
}

/// Mutates the length and the portable halves of the frame in `units`. It may keep the old CRC, and so look torn.
fn forge_framing(choices: &mut Choices<'_>, link: &Link, units: &mut Vec<u8>) {
    let length = units.len();
    let forged = choices.mutate(&units[4..64]);
    units.splice(4..64, forged);
    units.resize(length, 0);
    let body = Frame::stored_bytes(units).and_then(|end| units.get(PREFIX_BYTES..end));
    if let Some(crc) = body.filter(|_| choices.below(4) > 0).map(|body| link.checksum(body)) {
        units[..4].copy_from_slice(&crc.to_le_bytes());
    }
}
