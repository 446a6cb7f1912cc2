//! Keeps the largest of a stream of items.

/// Has the `capacity` items with the largest keys, and for a while as many others.
pub(super) struct Largest<T> {
    capacity: usize,
    items: Vec<(u64, T)>,
    /// The largest key of any item that has been dropped.
    cutoff: u64,
}

impl<T> Largest<T> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, items: Vec::new(), cutoff: 0 }
    }

    /// `item` is called only if the item is kept. One whose key is 0 never is.
    pub fn offer(&mut self, key: u64, item: impl FnOnce() -> T) {
        if key > self.cutoff {
            self.items.push((key, item()));
            if self.items.len() >= self.capacity.saturating_mul(2) {
                self.prune();
            }
        }
    }

    fn prune(&mut self) {
        self.items.sort_by_key(|&(key, _)| std::cmp::Reverse(key));
        self.cutoff = self.items.get(self.capacity).map_or(self.cutoff, |&(key, _)| key);
        self.items.truncate(self.capacity);
    }

    /// The items, the largest first, and a bound on the keys of all others.
    pub fn finish(mut self) -> (Vec<T>, u64) {
        self.prune();
        (self.items.into_iter().map(|(_, item)| item).collect(), self.cutoff)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn it_keeps_what_sorting_would(mut keys in prop::collection::vec(1..50u64, 0..100), capacity in 1..20usize) {
            let mut largest = Largest::new(capacity);
            keys.iter().for_each(|&key| largest.offer(key, || key));
            keys.sort_by(|one, other| other.cmp(one));
            let cutoff = keys.get(capacity).copied().unwrap_or(0);
            keys.truncate(capacity);
            prop_assert_eq!(largest.finish(), (keys, cutoff));
        }
    }
}
