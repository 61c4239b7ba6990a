//! IP address management: ranges, the choice of a ToR, the Lease store and the file store.
//!
//! Start at [`allocate`] and [`release`], which put the modules together.
//! [`config`] parses, [`plan`] says which ranges a call draws from, and [`protocol`] takes and frees addresses. The
//! protocol does no I/O of its own: it works through a [`store::Store`], a [`node::NodeState`] and a
//! [`deadline::RetryPolicy`], so that a model checker can run it as it ships.

pub mod config;
pub mod deadline;
pub mod lease;
pub mod node;
mod operations;
pub mod plan;
pub mod protocol;
pub mod set;
pub mod store;

pub use operations::{
    ReleaseOptions, allocate, collect_garbage, ensure_available, release, verify,
};

/// The first few of a list, for a message that must fit a pod's event.
pub fn some_of<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    const MAX: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<String> = items
        .by_ref()
        .take(MAX)
        .map(|item| item.to_string())
        .collect();
    match items.count() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
