//! Grouping things by a key, and finding the usual value among them.

use std::collections::BTreeMap;

/// The items that have each key, in their order. An item without a key is left out.
pub fn group_by<'a, T, K: Ord>(
    items: impl IntoIterator<Item = &'a T>,
    key: impl Fn(&'a T) -> Option<K>,
) -> BTreeMap<K, Vec<&'a T>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    for item in items {
        if let Some(key) = key(item) {
            groups.entry(key).or_default().push(item);
        }
    }
    groups
}

/// The value that comes more often than any other, and how often. None in a tie.
pub fn majority<T: Ord>(values: impl IntoIterator<Item = T>) -> Option<(T, usize)> {
    let mut counts = BTreeMap::<T, usize>::new();
    for value in values {
        *counts.entry(value).or_default() += 1;
    }
    let most = counts.values().copied().max()?;
    counts.retain(|_, count| *count == most);
    counts.pop_first().filter(|_| counts.is_empty())
}
