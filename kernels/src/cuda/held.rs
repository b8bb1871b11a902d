//! What a step's drafts would add to their sequences' state, until it is known how far they hold.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    mem,
    sync::Arc,
};

use super::{
    Cuda,
    arguments::{self, Address, Draft, Slotted},
    gpu::Result,
    kernel::Grid,
    module::Module,
    stream::{Buffer, Stream},
    workspace::Upload,
};
use crate::cache::Ring;

pub struct HeldState {
    /// The most draft tokens of a step.
    rows: usize,
    /// Every ring that the model writes, by its offset, with a row for each draft token. They are
    /// kept between steps, since a step that replays a graph names none.
    rings: BTreeMap<usize, (Ring, Buffer)>,
    /// The rings and the drafts, as the commit finds them.
    tables: Upload,
}

impl HeldState {
    pub fn new(stream: &Arc<Stream>, rows: usize) -> Self {
        Self { rows, rings: BTreeMap::new(), tables: Upload::new(stream) }
    }

    /// Takes the memory of the tables, and forgets the rings, whose places change with the size of
    /// the cache. They get their memory when the first graph is captured.
    pub fn end_survey(&mut self) -> Result<()> {
        let rings = mem::take(&mut self.rings).len();
        self.tables
            .reserve(rings * size_of::<arguments::Ring>() + self.rows * size_of::<Draft>())
            .map(drop)
    }
}

fn argument(ring: Ring, cache: Address, held: Address) -> arguments::Ring {
    arguments::Ring {
        place: Slotted::new(cache, ring.place),
        held,
        tokens: ring.tokens as u32,
        row_bytes: ring.row_bytes as u32,
    }
}

impl Cuda {
    /// A ring that a kernel is about to write, with the place for its draft rows.
    pub(super) fn ring(&mut self, ring: Ring) -> arguments::Ring {
        assert!(self.held.is_some() || self.step.drafts.is_empty(), "no drafts were expected");
        let mut address = Address::default();
        if let Some(HeldState { rows, rings, .. }) = &mut self.held {
            let held = match rings.entry(ring.place.offset) {
                Entry::Occupied(entry) => Ok(entry.into_mut()),
                Entry::Vacant(entry) => self
                    .queue
                    .stream
                    .allocate(*rows * ring.row_bytes)
                    .map(|held| entry.insert((ring, held))),
            };
            address = self.queue.note(held).map(|(_, held)| held.start).unwrap_or_default();
        }
        argument(ring, self.cache_start(), address)
    }

    /// Writes what the accepted draft tokens have held aside. The draws must have been issued.
    pub(super) fn commit_drafts(&mut self) -> Result<()> {
        let cache = self.cache_start();
        let drafts = &self.step.drafts;
        let Some(held) = self.held.as_mut().filter(|_| !drafts.is_empty()) else {
            return Ok(());
        };
        let rings = Vec::from_iter(
            held.rings.values().map(|(ring, held)| argument(*ring, cache, held.start)),
        );
        let rings_at =
            held.tables.send(&[bytemuck::cast_slice(&rings), bytemuck::cast_slice(drafts)])?;
        let drafts_at = rings_at + size_of_val(&*rings);
        self.sampler.share_tokens(&mut self.queue);
        let grid = Grid::new([drafts.len(), rings.len(), 1], 256);
        self.queue.launch(
            Module::Commit,
            "commit",
            grid,
            &[&self.step.place, &drafts_at, &rings_at],
        );
        self.queue.issue(None)
    }
}
