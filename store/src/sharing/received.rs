//! Storing a stream's records so that what the sender shared is shared here, without a key.

use super::Blocks;
use super::dedup::reference;
use crate::block::{Contents, read_block};
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::padded;
use crate::format::pointer::{Copies, Local};
use crate::format::sharing::{Count, Listing};
use crate::{Error, Result};

/// What is known of a record that the pool may have already.
pub(crate) struct Kinship {
    /// The listing to look for in the index, and to add if the pool does not have the record.
    pub listing: Listing,
    /// A live reference that may be to the same bytes, and its key in its tree.
    pub relative: Option<(Local, Key)>,
    /// Whether the stream may refer to it again, so that it must be found under `listing` afterwards.
    pub recurs: bool,
}

impl Blocks {
    /// Stores sealed records, which lie in `buffer` each at the next unit boundary, and hands
    /// over a reference to each in order. After a failure, only those handed over are held.
    pub(crate) fn store_received(
        &self,
        birth: Txg,
        copies: Copies,
        buffer: &[u8],
        sizes: &[usize],
        kinships: &[Option<Kinship>],
        hand_over: &mut dyn FnMut(Local),
    ) -> Result<()> {
        // New records are written in runs, with one write each. `start` is the first record
        // that is not yet written.
        let mut start = (0, 0);
        let mut write_up_to = |start: &mut (usize, usize), end: (usize, usize), then: Option<&Local>| {
            let (bytes, sizes) = (&buffer[start.1..end.1], &sizes[start.0..end.0]);
            let locals = self.write_blocks(Contents::Record, copies, birth, bytes, sizes)?;
            for (local, kinship) in locals.into_iter().zip(&kinships[start.0..]) {
                kinship.iter().for_each(|kinship| self.table().list(&local, kinship.listing.clone()));
                hand_over(local);
            }
            then.cloned().into_iter().for_each(&mut *hand_over);
            *start = end;
            Ok::<_, Error>(())
        };
        let mut offset = 0;
        for (at, (&size, kinship)) in sizes.iter().zip(kinships).enumerate() {
            let (here, record) = ((at, offset), &buffer[offset..][..size]);
            offset += padded(size);
            let Some(kinship) = kinship else { continue };
            if kinships[start.0..at].iter().flatten().any(|earlier| earlier.listing == kinship.listing) {
                write_up_to(&mut start, here, None)?;
            }
            if let Some(shared) = self.share_equal(record, kinship, birth, copies) {
                if let Err(error) = write_up_to(&mut start, here, Some(&shared)) {
                    return self.free(&shared.placement, birth).and(Err(error));
                }
                start = (at + 1, offset);
            }
        }
        write_up_to(&mut start, (sizes.len(), offset), None)
    }

    /// A new reference to a block that reads back as `record`, if there is one.
    fn share_equal(&self, record: &[u8], kinship: &Kinship, birth: Txg, copies: Copies) -> Option<Local> {
        let Kinship { listing, relative, recurs } = kinship;
        self.share_listed(listing, birth, copies, |stored| stored == record).or_else(|| {
            let (local, key) = relative.as_ref().filter(|(local, _)| {
                local.checksum == listing.checksum
                    && local.placement.copy_count() == copies
                    && read_block(self.vdev(), local).is_ok_and(|it| it == record)
            })?;
            let count = self.table.read().get(local.placement.address()).ok()?;
            let is_listed_otherwise = count.is_some_and(|count| count.listing.is_some());
            (!(*recurs && is_listed_otherwise))
                .then(|| self.share_and_list(local, *key, Some(listing.clone()), birth).ok())?
        })
    }

    fn listed_as(&self, listing: &Listing) -> Vec<Count> {
        self.table
            .read()
            .find(listing.handle)
            .filter(|count| count.listing.as_ref() == Some(listing))
            .collect()
    }

    /// A new reference to a block that has `listing` and `copies`, and whose stored bytes are as `is_meant` wants them.
    fn share_listed(
        &self,
        listing: &Listing,
        birth: Txg,
        copies: Copies,
        is_meant: impl Fn(&[u8]) -> bool,
    ) -> Option<Local> {
        self.listed_as(listing).iter().filter(|count| count.placement.copy_count() == copies).find_map(
            |count| {
                reference(count, birth).filter(|local| {
                    read_block(self.vdev(), local).is_ok_and(|it| is_meant(&it))
                        && self.table().acquire(count)
                })
            },
        )
    }

    /// As [`Self::share_listed`]. If the pool has the record only with other copies, it is stored again.
    pub(crate) fn repeat_listed(
        &self,
        listing: &Listing,
        birth: Txg,
        copies: Copies,
        is_meant: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Local>> {
        if let Some(shared) = self.share_listed(listing, birth, copies, &is_meant) {
            return Ok(Some(shared));
        }
        let read = |count: &Count| read_block(self.vdev(), &reference(count, birth)?).ok();
        let record = self.listed_as(listing).iter().filter_map(read).find(|record| is_meant(record));
        record.map(|record| self.store_again(record, Some(listing.clone()), birth, copies)).transpose()
    }

    /// A new reference to the record at `local`, or to a new block if that one has too few copies.
    pub(crate) fn borrow(
        &self,
        local: &Local,
        source: Key,
        listing: Option<Listing>,
        birth: Txg,
        copies: Copies,
    ) -> Result<Local> {
        if local.placement.copy_count() >= copies {
            return self.share_and_list(local, source, listing, birth);
        }
        let record = read_block(self.vdev(), local)?;
        let shared =
            listing.as_ref().and_then(|it| self.share_listed(it, birth, copies, |stored| stored == record));
        shared.map_or_else(|| self.store_again(record, listing, birth, copies), Ok)
    }

    fn store_again(
        &self,
        mut record: Vec<u8>,
        listing: Option<Listing>,
        birth: Txg,
        copies: Copies,
    ) -> Result<Local> {
        let size = record.len();
        record.resize(padded(size), 0);
        let local = self.write_blocks(Contents::Record, copies, birth, &record, &[size])?.remove(0);
        listing.into_iter().for_each(|listing| self.table().list(&local, listing));
        Ok(local)
    }

    /// As [`Self::share`], and lists the block unless it is listed.
    fn share_and_list(
        &self,
        local: &Local,
        source: Key,
        listing: Option<Listing>,
        birth: Txg,
    ) -> Result<Local> {
        let shared = self.share(local, Some(source), birth)?;
        listing.into_iter().for_each(|listing| self.table().list(local, listing));
        Ok(shared)
    }
}
