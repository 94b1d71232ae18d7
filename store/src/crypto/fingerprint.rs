//! Recognising equal records, without telling anyone who lacks the key what they hold.

use subtle::ConstantTimeEq;

use super::MasterKey;
use super::suite::KeyedHash;
use crate::format::pointer::Portable;
use crate::format::sharing::{Handle, Voucher};
use crate::format::{Suite, Wire};

/// The keyed hash of a record before compression. It is never stored whole.
pub(crate) struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub(crate) fn handle(&self) -> Handle {
        Handle::of(&self.0)
    }
}

/// The records that may share blocks: those of one master key and cipher, or all plain ones.
pub(crate) struct Domain {
    fingerprints: KeyedHash,
    vouchers: KeyedHash,
}

impl Domain {
    pub(super) fn plain() -> Self {
        Self { fingerprints: KeyedHash::Public([1; 32]), vouchers: KeyedHash::Public([2; 32]) }
    }

    pub(super) fn keyed(master: &MasterKey, suite: Suite) -> Self {
        let derive = |purpose| master.keyed_hash(suite.mode(), &format!("{purpose} {}", suite.cipher()));
        Self { fingerprints: derive("fingerprint"), vouchers: derive("voucher") }
    }

    pub(crate) fn fingerprint(&self, record: &[u8]) -> Fingerprint {
        Fingerprint(self.fingerprints.hash(record))
    }

    /// States that the block behind `portable` holds the record with this fingerprint.
    pub(crate) fn vouch(&self, fingerprint: &Fingerprint, portable: &Portable) -> Voucher {
        let mut message = fingerprint.0.to_vec();
        portable.put(&mut message);
        let hash = self.vouchers.hash(&message);
        Voucher { portable: portable.clone(), mac: *hash.first_chunk().expect("a hash has 32 bytes") }
    }

    pub(crate) fn accepts(&self, fingerprint: &Fingerprint, voucher: &Voucher) -> bool {
        self.vouch(fingerprint, &voucher.portable).mac.ct_eq(&voucher.mac).into()
    }
}
