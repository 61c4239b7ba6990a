//! Telling the usual value from the odd one.

use std::collections::BTreeMap;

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
