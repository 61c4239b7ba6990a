//! The resources that this node offers to the kubelet.

pub mod config;
#[cfg(test)]
mod config_tests;
pub mod current;
mod matching;
pub mod offer;
mod options;
pub mod source;
pub mod tors;
pub mod whole_nics;
pub mod withheld;

pub use self::options::Options;
