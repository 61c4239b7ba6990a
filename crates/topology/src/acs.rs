//! Access Control Services (ACS), with which a PCIe switch sends traffic between two of its ports up to the CPU.

use std::fs;

use crate::{PciAddress, Sysfs};

const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS: u16 = 0x000d;
const REDIRECTS_REQUESTS_OR_COMPLETIONS: u16 = 0x04 | 0x08;
/// Lets the traffic of a device with Address Translation Services take the short path all the same.
const DIRECT_TRANSLATED: u16 = 0x40;

impl Sysfs {
    /// Whether ACS at a bridge redirects all traffic between peers. Only root can read enough to tell.
    pub fn redirects_peer_traffic(&self, bridge: PciAddress) -> bool {
        let config = fs::read(self.directory_of(&bridge.into()).join("config")).unwrap_or_default();
        acs_control(&config).is_some_and(|control| {
            control & REDIRECTS_REQUESTS_OR_COMPLETIONS != 0 && control & DIRECT_TRANSLATED == 0
        })
    }
}

fn acs_control(config: &[u8]) -> Option<u16> {
    let word = |offset: usize| Some(u16::from_le_bytes(*config.get(offset..)?.first_chunk()?));
    let next = |&offset: &usize| {
        Some(usize::from(word(offset + 2)? >> 4 & !3))
            .filter(|next| *next >= FIRST_EXTENDED_CAPABILITY)
    };
    // A broken list may run in a circle.
    let mut capabilities =
        std::iter::successors(Some(FIRST_EXTENDED_CAPABILITY), next).take(config.len() / 4);
    word(capabilities.find(|&offset| word(offset) == Some(ACS))? + 6)
}
