//! Choosing the group for each write, so that every group fills at the same rate.

use crate::format::ids::Generation;

/// A batch is cut into no smaller parts than this, so that each is still worth a direct write.
const MIN_PART_UNITS: u64 = 128;

pub(super) struct Spread {
    /// The units of content that each group had room for, when the transaction first wrote.
    room_units: Vec<u64>,
    /// What each has been given since.
    given_units: Vec<u64>,
    /// The group that has the present part of the batch, and how much more of it that takes.
    current: usize,
    left_units: u64,
    part_units: u64,
}

impl Spread {
    pub(super) fn new(room_units: Vec<u64>, generation: Generation) -> Self {
        // Many transactions write only once, so the first turn must itself go by free space. Multiples
        // of the golden ratio spread successive generations evenly over the sum of it.
        let fraction = u128::from(generation.0.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut ticket = ((fraction * u128::from(room_units.iter().sum::<u64>())) >> 64) as u64;
        let has_ticket = |&room: &u64| ticket.checked_sub(room).map(|rest| ticket = rest).is_none();
        let current = room_units.iter().position(has_ticket).unwrap_or(0);
        Self {
            given_units: vec![0; room_units.len()],
            room_units,
            current,
            left_units: 0,
            part_units: MIN_PART_UNITS,
        }
    }

    /// Divides the next `units` into equal parts, which the groups can write at the same time.
    pub(super) fn begin_batch(&mut self, units: u64) {
        let parts = (units / MIN_PART_UNITS).clamp(1, self.room_units.len() as u64);
        (self.part_units, self.left_units) = (units.div_ceil(parts), 0);
    }

    /// The group that is next to be given anything: the one that has had the least for its room.
    pub(super) fn next(&mut self) -> usize {
        if self.left_units == 0 {
            self.left_units = self.part_units;
            if self.given_units.iter().any(|&given| given > 0) {
                let share = |&at: &usize| (self.given_units[at] as f64 + 1.0) / self.room_units[at] as f64;
                let emptiest = (0..self.room_units.len()).min_by(|a, b| share(a).total_cmp(&share(b)));
                self.current = emptiest.unwrap_or(0);
            }
        }
        self.current
    }

    /// Notes that `group` has taken `units` of the batch, whether or not it was that group's turn.
    pub(super) fn give(&mut self, group: usize, units: u32) {
        self.given_units[group] += u64::from(units);
        (self.current, self.left_units) = (group, self.left_units.saturating_sub(units.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(spread: &mut Spread, records: u64) -> Vec<usize> {
        spread.begin_batch(records * 32);
        let mut take = |_| {
            let group = spread.next();
            spread.give(group, 32);
            group
        };
        (0..records).map(&mut take).collect()
    }

    #[test]
    fn a_batch_is_cut_into_one_run_for_each_group() {
        let mut spread = Spread::new(vec![1 << 20; 2], Generation(1));
        for _ in 0..10 {
            let groups = write(&mut spread, 16);
            assert_eq!(groups.chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>(), [8, 8]);
        }
    }

    #[test]
    fn writes_follow_free_space_in_one_transaction_and_over_many() {
        let new = |generation| Spread::new(vec![1 << 20, 3 << 20, 0], Generation(generation));
        let mut spread = new(1);
        let in_one: Vec<_> = (0..100).flat_map(|_| write(&mut spread, 16)).collect();
        let over_many: Vec<_> = (0..1600).flat_map(|generation| write(&mut new(generation), 1)).collect();
        for groups in [in_one, over_many] {
            let count = |group| groups.iter().filter(|&&it| it == group).count();
            assert!(count(0).abs_diff(400) <= 16 && count(2) == 0, "{} and {}", count(0), count(2));
        }
    }
}
