//! Which GPU each VF is for.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;

use crate::{PciAddress, Sysfs};

/// A root port and a switch's upstream port.
const ONE_SWITCH: usize = 2;

type Bridges = Vec<PciAddress>;

/// For each PF, the numbers of the GPUs that share a PCIe switch with it and that it serves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Affinity(BTreeMap<PciAddress, Vec<usize>>);

impl Affinity {
    /// Pairs these PFs with the node's GPUs.
    pub fn from_sysfs(
        sysfs: &Sysfs,
        gpus: &[PciAddress],
        pfs: impl IntoIterator<Item = PciAddress>,
    ) -> Result<Self> {
        let gpus: Vec<Bridges> = gpus
            .iter()
            .map(|&gpu| sysfs.bridges_above(gpu))
            .collect::<Result<_>>()?;
        // The ports of one card stay together, so that a GPU gets each of its planes.
        let mut cards: BTreeMap<Bridges, Vec<PciAddress>> = BTreeMap::new();
        for pf in pfs {
            cards.entry(sysfs.bridges_above(pf)?).or_default().push(pf);
        }
        let closeness = |card: &Bridges| gpus.iter().map(|gpu| shared(card, gpu)).collect();
        let served = pair(&cards.keys().map(closeness).collect::<Vec<_>>(), gpus.len());
        let ports = cards.into_values().zip(served);
        Ok(Self(
            ports
                .flat_map(|(pfs, gpus)| pfs.into_iter().map(move |pf| (pf, gpus.clone())))
                .collect(),
        ))
    }

    /// The GPUs that a PF serves.
    pub fn gpus_of(&self, pf: PciAddress) -> &[usize] {
        self.0.get(&pf).map_or(&[], Vec::as_slice)
    }

    /// The GPU of one of a PF's VFs. The VFs are assigned to the PF's GPUs in turn.
    pub fn gpu_of(&self, pf: PciAddress, index: u32) -> Option<usize> {
        let gpus = self.gpus_of(pf);
        Some(gpus[usize::try_from(index).ok()?.checked_rem(gpus.len())?])
    }
}

fn shared(one: &Bridges, other: &Bridges) -> usize {
    one.iter()
        .zip(other)
        .take_while(|(one, other)| one == other)
        .count()
}

/// The GPUs of each card, from how many bridges each card shares with each GPU.
fn pair(closeness: &[Vec<usize>], gpus: usize) -> Vec<Vec<usize>> {
    let mut served = vec![Vec::new(); closeness.len()];
    let mut cards_of = vec![0; gpus];
    // Some switches appear as a tree of virtual switches. The deepest card has the least choice, so chooses first.
    let mut cards: Vec<usize> = (0..closeness.len()).collect();
    cards.sort_by_key(|&card| Reverse(closeness[card].iter().max()));
    for card in cards {
        let near = (0..gpus).filter(|&gpu| closeness[card][gpu] >= ONE_SWITCH);
        if let Some(gpu) = near.min_by_key(|&gpu| (Reverse(closeness[card][gpu]), cards_of[gpu])) {
            served[card].push(gpu);
            cards_of[gpu] += 1;
        }
    }
    for gpu in (0..gpus).filter(|&gpu| cards_of[gpu] == 0) {
        let near = (0..closeness.len()).filter(|&card| closeness[card][gpu] >= ONE_SWITCH);
        if let Some(card) =
            near.min_by_key(|&card| (Reverse(closeness[card][gpu]), served[card].len()))
        {
            served[card].push(gpu);
            served[card].sort_unstable();
        }
    }
    served
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behind_a_virtual_switch_two_cards_still_get_a_gpu_each() {
        assert_eq!(pair(&[vec![2, 2], vec![4, 2]], 2), [[1], [0]]);
    }

    #[test]
    fn spare_gpus_share_cards_evenly_and_spare_cards_share_gpus() {
        assert_eq!(pair(&[vec![2; 4], vec![2; 4]], 4), [[0, 2], [1, 3]]);
        assert_eq!(pair(&vec![vec![2; 2]; 4], 2), [[0], [1], [0], [1]]);
    }

    #[test]
    fn a_card_that_reaches_a_gpu_only_through_the_cpu_serves_none() {
        assert_eq!(pair(&[vec![0, 1], vec![2, 0]], 2), [vec![], vec![0]]);
    }
}
