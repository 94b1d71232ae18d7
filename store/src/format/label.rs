//! The label that marks a member.

use super::frame::{Rejected, frame, unframe};
use super::geometry::Geometry;
use super::ids::Guid;
use super::wire::wire_struct;

const LABEL_MAGIC: &[u8; 8] = b"CENOTE\0L";

wire_struct! {
    /// What a member says about itself. Only the name ever changes.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub(crate) struct Label {
        pub pool: Guid,
        pub member: Guid,
        /// The pool's name, so that messages can give it when too few members are here to open the pool.
        pub name: String,
        /// The geometry of the first group, whichever group the member is in.
        pub geometry: Geometry,
    }
    valid = |l| l.name.len() <= 255;
}

impl Label {
    /// The label of another member of the same pool.
    pub(crate) fn for_member(&self, member: Guid) -> Self {
        Self { member, ..self.clone() }
    }

    /// Whether both are labels of one pool. A member that was away during a rename has the old name.
    pub(crate) fn is_of_same_pool(&self, other: &Self) -> bool {
        (self.pool, self.geometry) == (other.pool, other.geometry)
    }

    pub(crate) fn to_unit(&self) -> Vec<u8> {
        frame(LABEL_MAGIC, self, 1).expect("a label is far smaller than a unit")
    }

    pub(crate) fn from_unit(unit: &[u8]) -> Result<Self, Rejected> {
        unframe(LABEL_MAGIC, unit)
    }
}
