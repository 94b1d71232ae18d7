//! Finding every reference to a damaged record.
//!
//! A scrub reads a shared block once, under the first file that has it. The other files are damaged too.

use std::collections::HashMap;

use super::inventory::Inventory;
use super::scan::Found;
use crate::format::health::DamagedBlock;
use crate::format::ids::{Address, Guid};
use crate::format::node::Key;
use crate::format::pointer::Pointer;
use crate::space::Reachable;
use crate::tree::{Flow, NodeReader, Place, Visitor, walk};
use crate::{Error, Result};

/// Lists the other references to what has been found damaged. It reads only nodes.
pub(super) fn note(inventory: &Inventory<'_>, found: &mut Found) -> Result<()> {
    let (sharing, vdev) = (&inventory.root.sharing, inventory.catalog.0.vdev());
    if found.damaged.is_empty() || (sharing.counts.is_none() && !sharing.is_suspended) {
        return Ok(());
    }
    let mut search = Search {
        damaged: found.damaged.iter().map(|block| (block.address, block.clone())).collect(),
        seen: Reachable::new(vdev.groups(), inventory.root),
        lineage: None,
        found,
    };
    inventory.for_each_tree(|tree| {
        search.lineage = tree.lineage();
        walk(&NodeReader::new(vdev.clone(), None), tree.root, &mut search).map(drop)
    })
}

struct Search<'a> {
    damaged: HashMap<Address, DamagedBlock>,
    seen: Reachable,
    lineage: Option<Guid>,
    found: &'a mut Found,
}

impl Visitor for Search<'_> {
    fn enter(&mut self, pointer: &Pointer, _: &Place) -> Result<Flow> {
        Ok(if self.seen.mark(pointer.local.placement.extents[0]) { Flow::Descend } else { Flow::Skip })
    }

    fn record(&mut self, key: Key, pointer: &Pointer) -> Result<()> {
        let first = self.damaged.get(&pointer.local.placement.address());
        let block = first.map(|first| DamagedBlock { lineage: self.lineage, key, ..first.clone() });
        if let Some(block) = block.filter(|block| !self.found.damaged.contains(block)) {
            self.found.list(block);
        }
        Ok(())
    }

    fn leave(&mut self, _: &Pointer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    /// The scan has already listed a node that cannot be read.
    fn lost(&mut self, _: &Pointer, _: &Place, _: Error) -> Result<()> {
        Ok(())
    }
}
