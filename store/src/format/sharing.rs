//! The pool's record of shared blocks: their counts, and the index that finds them.

use super::ids::{Address, Checksum, Txg};
use super::node::Key;
use super::pointer::{Placement, Pointer, Portable};
use super::wire::{Decoded, Wire, ensure, wire_struct};

wire_struct! {
    /// The root record's pointers to the two trees, and its sums over them.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct SharingRoot {
        pub counts: Option<Pointer>,
        pub index: Option<Pointer>,
        pub listed: Listed,
        /// The number of [`Releases`] items in the count tree.
        pub backlog: u32,
        /// Set while a recount rebuilds the counts, which cannot be trusted until it has.
        pub is_suspended: bool,
    }
}

wire_struct! {
    /// Sums over the blocks that the index lists.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Listed {
        pub blocks: u64,
        pub allocated_bytes: u64,
        /// What they would take if each reference had a block of its own.
        pub referenced_bytes: u64,
    }
}

impl Listed {
    pub(crate) fn ratio(&self) -> f64 {
        if self.allocated_bytes == 0 {
            1.0
        } else {
            self.referenced_bytes as f64 / self.allocated_bytes as f64
        }
    }

    /// Puts `new` in the place of `old`. The sums come from disk, so they saturate.
    pub(crate) fn replace(&mut self, old: Option<&Count>, new: Option<&Count>) {
        let terms = |count: Option<&Count>| {
            count.filter(|count| count.listing.is_some()).map_or([0; 3], |count| {
                let bytes = count.placement.allocated_bytes();
                [1, bytes, bytes.saturating_mul(count.references)]
            })
        };
        let sums = [&mut self.blocks, &mut self.allocated_bytes, &mut self.referenced_bytes];
        for ((sum, old), new) in sums.into_iter().zip(terms(old)).zip(terms(new)) {
            *sum = sum.saturating_sub(old).saturating_add(new);
        }
    }
}

/// What the index finds a block by: 56 bits of a hash. It proves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handle(u64);

impl Handle {
    pub(crate) fn of(hash: &[u8; 32]) -> Self {
        Self(u64::from_le_bytes(*hash.first_chunk().expect("a hash has 32 bytes")) >> 8)
    }

    /// The index's key for the block at `address`.
    pub(crate) fn key(self, address: Address) -> Key {
        Key::new(self.0, address.0, 0)
    }

    /// The index's keys for all the blocks that it finds.
    pub(crate) fn keys(self) -> std::ops::Range<Key> {
        Key::object(self.0)
    }
}

impl Wire for Handle {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let value = u64::take(input)?;
        ensure(value < 1 << 56, "handle").map(|()| Self(value))
    }
}

wire_struct! {
    /// Proof, to whoever has a record and the key, that a block holds that record.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Voucher {
        pub portable: Portable,
        /// Covers the domain, the record's fingerprint and `portable`.
        pub mac: [u8; 16],
    }
}

wire_struct! {
    /// How the index lists a block.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Listing {
        /// From the record's fingerprint if there is a voucher, and else from the stored bytes.
        pub handle: Handle,
        pub checksum: Checksum,
        pub voucher: Option<Voucher>,
    }
}

wire_struct! {
    /// An item of the count tree.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Count {
        pub references: u64,
        /// When the block was written, or earlier.
        pub written: Txg,
        pub placement: Placement,
        /// The key, in its dataset's tree, of the record that a range copy was made from.
        pub source: Option<Key>,
        pub listing: Option<Listing>,
    }
    valid = |c| (1..1 << 60).contains(&c.references)
        && c.placement.is_record
        && c.voucher().is_none_or(|voucher| voucher.portable.payload_bytes == c.placement.bytes);
}

impl Count {
    /// The keys of all counts.
    pub(crate) const KEYS: std::ops::Range<Key> = Key::MIN..Releases::key(0);

    pub(crate) fn key(address: Address) -> Key {
        Key::new(0, 0, address.0)
    }

    pub(crate) fn voucher(&self) -> Option<&Voucher> {
        self.listing.as_ref()?.voucher.as_ref()
    }

    /// Its key in the index, if it is listed.
    pub(crate) fn index_key(&self) -> Option<Key> {
        Some(self.listing.as_ref()?.handle.key(self.placement.address()))
    }
}

/// An item of the backlog: the addresses of references that were dropped when there was no room to lower
/// their counts. They ascend, and are stored as differences of a byte or so each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Releases(pub Vec<Address>);

impl Releases {
    pub(crate) const fn key(number: u32) -> Key {
        Key::new(1, 0, number as u64)
    }
}

impl Wire for Releases {
    fn put(&self, out: &mut Vec<u8>) {
        let before = std::iter::once(&Address(0)).chain(&self.0);
        self.0.iter().zip(before).map(|(this, before)| this.0 - before.0).collect::<Vec<_>>().put(out);
    }

    fn take(input: &mut &[u8]) -> Decoded<Self> {
        let (mut addresses, mut last) = (Vec::<Address>::take(input)?, 0);
        for address in &mut addresses {
            last += address.0;
            ensure(last < 1 << 60, "address")?;
            *address = Address(last);
        }
        Ok(Self(addresses))
    }
}

wire_struct! {
    /// What a stream says about a record that has a reference count in the sender's pool.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    pub(crate) struct Hint {
        pub fingerprint: Option<Fingerprinted>,
        /// A key at which the base snapshot may have the same block.
        pub source: Option<Key>,
    }
}

wire_struct! {
    /// The part of a [`Listing`] that only the holder of the key can compute.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Fingerprinted {
        pub handle: Handle,
        pub voucher: Voucher,
    }
}

impl Hint {
    /// How a receiver lists the record. `domain` names its key and cipher, and is empty if it is plain.
    pub(crate) fn listing(&self, domain: &[u8], checksum: Checksum, stored_bytes: usize) -> Listing {
        match self.fingerprint.clone().filter(|it| it.voucher.portable.payload_bytes as usize == stored_bytes)
        {
            Some(Fingerprinted { handle, voucher }) => Listing { handle, checksum, voucher: Some(voucher) },
            None => {
                let handle = Handle::of(blake3::hash(&[domain, &checksum.0].concat()).as_bytes());
                Listing { handle, checksum, voucher: None }
            }
        }
    }
}

impl From<Count> for Hint {
    fn from(count: Count) -> Self {
        let fingerprinted = |it: Listing| Some(Fingerprinted { handle: it.handle, voucher: it.voucher? });
        Self { fingerprint: count.listing.and_then(fingerprinted), source: count.source }
    }
}
