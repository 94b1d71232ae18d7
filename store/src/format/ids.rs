//! Counters and identifiers.

use super::wire::{Decoded, Wire, ensure};

const COUNTER_LIMIT: u64 = 1 << 60;

/// Declares a counter. Decoding bounds it, so adding to it cannot overflow.
macro_rules! counter {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(pub u64);

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                self.0.put(out);
            }

            fn take(input: &mut &[u8]) -> Decoded<Self> {
                let value = u64::take(input)?;
                ensure(value < COUNTER_LIMIT, stringify!($name))?;
                Ok(Self(value))
            }
        }
    };
}

/// Declares an identifier made of random or derived bytes.
macro_rules! opaque {
    ($(#[$doc:meta])* $name:ident, $length:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub(crate) struct $name(pub [u8; $length]);

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                self.0.put(out);
            }

            fn take(input: &mut &[u8]) -> Decoded<Self> {
                Wire::take(input).map(Self)
            }
        }
    };
}

counter! {
    /// The pool's logical clock. It advances at every commit and with every
    /// dataset or snapshot made, and stamps each reference with its birth.
    Txg
}
counter! {
    /// The number of a root record: one more at every commit.
    Generation
}
counter! {
    /// The number of an allocatable unit.
    Address
}
counter! {
    /// An inode number. Never reused within a dataset.
    Ino
}
counter! {
    /// A dataset or snapshot in the catalog: the txg that created it.
    ObjectId
}
counter! {
    /// A dead list: the txg that began it.
    ListId
}
counter! {
    /// The number of a head in a bucket. It rises by one with each.
    Serial
}

opaque! {
    /// A random identity that survives renames and replication.
    Guid, 8
}
opaque! {
    /// Names a master key, and is derived from it.
    KeyId, 16
}
opaque! {
    /// Names a key slot, in whichever pool it is.
    SlotId, 8
}
opaque! {
    /// Selects one subkey of a master key.
    Salt, 8
}
opaque! {
    /// XXH3-128 of a block's stored bytes, little-endian.
    Checksum, 16
}

impl Txg {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// The txg of a snapshot. For `None` it is a txg that every reference is born after.
    pub(crate) fn of(snapshot: Option<ObjectId>) -> Self {
        Self(snapshot.map_or(0, |id| id.0))
    }
}

impl Generation {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Serial {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Ino {
    pub(crate) const ROOT: Self = Self(1);
}

impl ObjectId {
    /// The dataset that bears the pool's name.
    pub(crate) const ROOT: Self = Self(1);

    /// Applies the bound of decoding to an id that is a field of a key, which may hold any number.
    pub(crate) fn checked(self) -> Decoded<Self> {
        ensure(self.0 < COUNTER_LIMIT, "ObjectId").map(|()| self)
    }

    pub(crate) fn txg(self) -> Txg {
        Txg(self.0)
    }
}

impl Guid {
    /// The snapshots of one command get consecutive guids, from a random start.
    pub(crate) fn next(self) -> Self {
        Self(self.number().wrapping_add(1).to_le_bytes())
    }

    /// Whether two snapshots were taken by one command. Unrelated ones pass with a chance of 1 in 2^43.
    pub(crate) fn is_of_same_batch(self, other: Self) -> bool {
        self.number().abs_diff(other.number()) < 1 << 20
    }

    pub(crate) fn number(self) -> u64 {
        u64::from_le_bytes(self.0)
    }
}

impl Checksum {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(bytes).to_le_bytes())
    }
}
