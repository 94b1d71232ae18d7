//! Storing a stream's records so that what the sender shared is shared here, without a key.

use super::Blocks;
use super::dedup::reference;
use crate::block::{Contents, read_block};
use crate::format::ids::Txg;
use crate::format::node::Key;
use crate::format::padded;
use crate::format::pointer::Local;
use crate::format::sharing::Listing;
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
            let locals = self.write_blocks(Contents::Record, birth, bytes, sizes)?;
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
            if let Some(shared) = self.share_equal(record, kinship, birth) {
                if let Err(error) = write_up_to(&mut start, here, Some(&shared)) {
                    return self.free(&shared.placement, birth).and(Err(error));
                }
                start = (at + 1, offset);
            }
        }
        write_up_to(&mut start, (sizes.len(), offset), None)
    }

    /// A new reference to a block that reads back as `record`, if there is one.
    fn share_equal(&self, record: &[u8], kinship: &Kinship, birth: Txg) -> Option<Local> {
        let Kinship { listing, relative, recurs } = kinship;
        self.share_listed(listing, birth, |stored| stored == record).or_else(|| {
            let (local, key) = relative.as_ref().filter(|(local, _)| {
                local.checksum == listing.checksum
                    && read_block(self.vdev(), local).is_ok_and(|it| it == record)
            })?;
            let count = self.table.read().get(local.placement.address()).ok()?;
            let is_listed_otherwise = count.is_some_and(|count| count.listing.is_some());
            (!(*recurs && is_listed_otherwise))
                .then(|| self.share_and_list(local, *key, Some(listing.clone()), birth).ok())?
        })
    }

    /// A new reference to a block that has `listing`, and whose stored bytes are as `is_meant` wants them.
    pub(crate) fn share_listed(
        &self,
        listing: &Listing,
        birth: Txg,
        is_meant: impl Fn(&[u8]) -> bool,
    ) -> Option<Local> {
        let counts: Vec<_> = self.table.read().find(listing.handle).collect();
        counts.iter().filter(|count| count.listing.as_ref() == Some(listing)).find_map(|count| {
            reference(count, birth).filter(|local| {
                read_block(self.vdev(), local).is_ok_and(|it| is_meant(&it)) && self.table().acquire(count)
            })
        })
    }

    /// As [`Self::share`], and lists the block unless it is listed.
    pub(crate) fn share_and_list(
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
