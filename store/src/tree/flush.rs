//! Writing a tree's changed nodes, children before parents.

use std::sync::Arc;

use super::node::{Link, Node, Value};
use super::{Nodes, Tree};
use crate::Result;
use crate::block::BlockWriter;
use crate::crypto::Envelope;
use crate::crypto::aead::BATCH_RECORDS;
use crate::format::ids::Txg;
use crate::format::node::{Key, Shape, StoredNode, put_value};
use crate::format::pointer::Pointer;
use crate::format::{Wire, padded};

impl Tree {
    /// Writes every changed node, born at `birth`, and returns the root. A
    /// failure leaves the tree whole, with the unwritten nodes still dirty.
    pub(crate) fn flush(&mut self, writer: &BlockWriter, birth: Txg) -> Result<Option<Pointer>> {
        self.nodes.flush(self.root.iter_mut().collect(), writer, birth)?;
        Ok(self.root.as_ref().map(|root| root.stored().clone()))
    }
}

impl Link {
    /// The pointer of a link that is known not to be dirty.
    pub(super) fn stored(&self) -> &Pointer {
        match self {
            Self::Stored(pointer) => pointer,
            Self::Dirty(_) => unreachable!("a node that was read or flushed has only stored children"),
        }
    }
}

impl Node {
    /// The keys and pointers of a node that has no dirty child.
    pub(super) fn entries(&self) -> impl Iterator<Item = (Key, Option<&Pointer>)> {
        let items = self.items.iter().map(|item| (item.key, item.value.pointer()));
        items.chain(self.children.iter().map(|child| (child.key, Some(child.link.stored()))))
    }

    fn shape(&self) -> Vec<u8> {
        let entries =
            self.entries().map(|(key, pointer)| (key, pointer.map(|pointer| pointer.portable.clone())));
        Shape { level: self.level, entries: entries.collect() }.encode()
    }

    fn payload(&self) -> Vec<u8> {
        let mut payload = Vec::with_capacity(self.weight);
        for item in &self.items {
            if let Value::Bytes(bytes) = &item.value {
                put_value(bytes, &mut payload);
            }
        }
        payload
    }
}

impl Nodes {
    /// Writes the dirty ones among sibling `links`, in batches that fill the cipher.
    fn flush(&mut self, mut links: Vec<&mut Link>, writer: &BlockWriter, birth: Txg) -> Result<()> {
        links.retain(|link| matches!(link, Link::Dirty(_)));
        for batch in links.chunks_mut(BATCH_RECORDS) {
            let mut nodes = Vec::new();
            for link in batch.iter_mut() {
                if let Link::Dirty(node) = link {
                    let children = Arc::make_mut(node).children.iter_mut().map(|child| &mut child.link);
                    self.flush(children.collect(), writer, birth)?;
                    nodes.push(node.clone());
                }
            }
            let pointers = self.write(&nodes, writer, birth)?;
            for ((link, node), pointer) in batch.iter_mut().zip(nodes).zip(pointers) {
                self.changes.born += pointer.usage();
                self.dirty_bytes -= node.weight;
                self.dirty_nodes -= 1;
                self.cache.insert(&pointer, node);
                **link = Link::Stored(Box::new(pointer));
            }
        }
        Ok(())
    }

    fn write(&self, nodes: &[Arc<Node>], writer: &BlockWriter, birth: Txg) -> Result<Vec<Pointer>> {
        let parts = nodes.iter().map(|node| {
            let mut payload = node.payload();
            let worthwhile = payload.len() * 15 / 16;
            let portable = self.encoding.compress(&mut payload, worthwhile);
            payload.truncate(portable.payload_bytes as usize);
            (node.shape(), payload, portable)
        });
        let mut parts: Vec<_> = parts.collect();
        let envelopes = parts.iter_mut().map(|(shape, payload, portable)| Envelope {
            portable,
            associated: shape,
            payload,
        });
        self.encoding.seal.seal(&mut envelopes.collect::<Vec<_>>());

        let mut buffer = Vec::with_capacity(nodes.iter().map(|node| padded(node.weight)).sum());
        let mut sizes = Vec::new();
        for (node, (shape, payload, _)) in nodes.iter().zip(&parts) {
            let start = buffer.len();
            StoredNode::put(
                shape,
                node.entries().filter_map(|(_, pointer)| Some(&pointer?.local)),
                payload,
                &mut buffer,
            );
            sizes.push(buffer.len() - start);
            buffer.resize(padded(buffer.len()), 0);
        }
        let locals = writer.write_blocks(self.contents, self.encoding.copies, birth, &buffer, &sizes)?;
        Ok(parts.into_iter().zip(locals).map(|((.., portable), local)| Pointer { portable, local }).collect())
    }
}
