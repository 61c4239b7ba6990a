//! The one model of this node's hardware. The device plugin offers from it, `doctor` checks it, and `prepare` acts on it.

mod observe;
mod types;

pub use self::observe::{observe, refresh};
pub use self::types::{Function, HeardSwitches, Inventory, Kind, Nic, Pf};
