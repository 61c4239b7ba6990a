//! The network between the nodes: how the rails are cabled, and whether they carry packets.
//!
//! Each agent writes a `report` of its ports. The controller gives each port a few `peers`, which the agent's `monitor`
//! probes. From all reports, `diagnosis` names the faulty ports, for the controller and for `railyard fabric`.

pub mod all_pairs;
mod cabling;
pub mod diagnosis;
mod history;
pub mod monitor;
pub mod peers;
mod prober;
pub mod report;
pub mod state;
#[cfg(test)]
mod tests;
pub mod withholding;
