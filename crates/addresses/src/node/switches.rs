//! The switch that each PF is cabled to, as the agent has heard it by LLDP.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use netlink::{Link, LldpFrame};
use sandbox::record::{self, Record};
use serde::{Deserialize, Serialize};

/// A forged frame must not count for the 18 hours that it may ask for.
const MAX_TIME_TO_LIVE: Duration = Duration::from_mins(10);
/// How long a switch that has fallen silent is still shown for a link that has carrier.
const REMEMBER_FOR: Duration = Duration::from_mins(10);
/// Further neighbours are ignored, so that a flood can neither fill the disk nor push the real switch out.
const MAX_NEIGHBOURS: usize = 4;

/// A port of a switch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwitchPort {
    /// The switch's name.
    pub name: String,
    /// The port's name.
    pub port: String,
}

/// What has been heard on each PF, by the name of its link. Every `now` is the time since the boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Switches {
    boot_id: String,
    links: BTreeMap<String, Heard>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heard {
    /// The link's count when the neighbours were heard.
    carrier_changes: u32,
    /// The first to be heard comes first.
    neighbours: Vec<Neighbour>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Neighbour {
    #[serde(flatten)]
    switch: SwitchPort,
    /// In seconds since the boot.
    expires: u64,
}

impl Record for Switches {
    const VERSION: u32 = 1;
    // The switches say it again.
    const IS_DURABLE: bool = false;
}

fn file_in(data_dir: &Path) -> PathBuf {
    data_dir.join("ipam/switches.json")
}

impl Switches {
    /// What was last saved under `data_dir`. All that an earlier boot heard has expired.
    pub fn read(data_dir: &Path) -> Result<Self> {
        let mut switches: Self = record::read_if_whole(&file_in(data_dir)).unwrap_or_default();
        let boot_id = sandbox::boot_id()?;
        if switches.boot_id != boot_id {
            switches.boot_id = boot_id;
            switches.neighbours().for_each(|old| old.expires = 0);
        }
        Ok(switches)
    }

    /// Saves this under `data_dir`. A failure removes the old file, which needs no free space.
    pub fn keep(&self, data_dir: &Path) -> Result<()> {
        let path = file_in(data_dir);
        record::write(&path, self).inspect_err(|_| _ = record::remove(&path))
    }

    /// The names of the switches that are on a link now, or on the links below a bond, a bridge or a VLAN.
    pub fn on_link(&self, link: &Link, links: &[Link], now: Duration) -> Vec<String> {
        let is_below = |other: &&Link| {
            other.controller == Some(link.index)
                || (link.kind.as_deref() == Some("vlan") && link.lower == Some(other.index))
        };
        let mut names = match self.links.get(&link.name) {
            Some(heard) if heard.carrier_changes != link.carrier_changes => Vec::new(),
            Some(_) => self.on_name(&link.name, now),
            None => {
                let below = links.iter().filter(is_below);
                below
                    .flat_map(|lower| self.on_link(lower, links, now))
                    .collect()
            }
        };
        names.sort();
        names.dedup();
        names
    }

    /// The same for a PF whose link is not at hand, so that a cable that has just been moved goes unnoticed.
    pub fn on_name(&self, link: &str, now: Duration) -> Vec<String> {
        let all = self
            .links
            .get(link)
            .into_iter()
            .flat_map(|heard| &heard.neighbours);
        all.filter(|neighbour| neighbour.expires > now.as_secs())
            .map(|neighbour| neighbour.switch.name.clone())
            .collect()
    }

    /// The switch that a link is on, or was on before its cable was pulled. It must not choose a range.
    pub fn last_heard(&self, link: &str) -> Option<&SwitchPort> {
        Some(&self.links.get(link)?.neighbours.first()?.switch)
    }

    /// For an agent that starts. Nobody has listened meanwhile, so a switch's silence counts from `now`.
    pub fn resume(&mut self, now: Duration) {
        for neighbour in self.neighbours() {
            neighbour.expires = neighbour.expires.max(now.as_secs());
        }
    }

    fn neighbours(&mut self) -> impl Iterator<Item = &mut Neighbour> {
        let links = self.links.values_mut();
        links.flat_map(|heard| &mut heard.neighbours)
    }

    /// Takes in the frames that a link has received since the last call.
    pub fn update(&mut self, link: &Link, mut frames: &[LldpFrame], now: Duration) {
        let seconds = now.as_secs();
        let heard = self.links.entry(link.name.clone()).or_default();
        if heard.carrier_changes != link.carrier_changes {
            heard.carrier_changes = link.carrier_changes;
            heard
                .neighbours
                .iter_mut()
                .for_each(|old| old.expires = seconds);
            // The earlier frames may have come through another cable.
            frames = &frames[frames.len().saturating_sub(1)..];
        }
        for frame in frames.iter().filter(|_| link.has_carrier) {
            heard.add(frame, seconds);
        }
        let is_fresh = |neighbour: &Neighbour| neighbour.expires > seconds;
        if heard.neighbours.iter().any(is_fresh) {
            heard.neighbours.retain(is_fresh);
        } else if link.has_carrier {
            heard
                .neighbours
                .retain(|old| old.expires + REMEMBER_FOR.as_secs() > seconds);
        }
        if heard.neighbours.is_empty() {
            self.links.remove(&link.name);
        }
    }
}

impl Heard {
    fn add(&mut self, frame: &LldpFrame, now: u64) {
        let expires = now + frame.time_to_live.min(MAX_TIME_TO_LIVE).as_secs();
        let Some(name) = frame.system_name.clone().filter(|_| expires > now) else {
            return;
        };
        let switch = SwitchPort {
            name,
            port: frame.port.clone(),
        };
        // No frame shortens an entry's life, or a forged farewell would make room for a forged switch.
        if let Some(known) = self
            .neighbours
            .iter_mut()
            .find(|known| known.switch == switch)
        {
            known.expires = known.expires.max(expires);
        } else {
            self.neighbours.retain(|old| old.expires > now);
            self.neighbours.push(Neighbour { switch, expires });
            self.neighbours.truncate(MAX_NEIGHBOURS);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(carrier_changes: u32) -> Link {
        Link {
            index: 2,
            name: "rail0".into(),
            has_carrier: carrier_changes % 2 == 1,
            carrier_changes,
            ..Link::default()
        }
    }

    fn from(name: &str) -> LldpFrame {
        LldpFrame {
            source: netlink::Mac::default(),
            system_name: Some(name.into()),
            port: "swp9".into(),
            time_to_live: at(120),
            is_station: false,
        }
    }

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn on_leaf_a() -> Switches {
        let mut switches = Switches::default();
        switches.update(&link(1), &[from("leaf-a")], at(100));
        switches
    }

    #[test]
    fn a_switch_counts_until_its_frame_expires_or_the_carrier_changes_even_if_no_agent_runs() {
        let switches = on_leaf_a();
        assert_eq!(switches.on_link(&link(1), &[], at(219)), ["leaf-a"]);
        assert!(switches.on_link(&link(1), &[], at(220)).is_empty());
        assert!(switches.on_link(&link(3), &[], at(101)).is_empty());
    }

    #[test]
    fn a_pulled_cable_keeps_its_last_switch_for_show_and_a_moved_one_has_only_the_new() {
        let mut switches = on_leaf_a();
        switches.update(&link(2), &[from("leaf-a")], at(110));
        switches.update(&link(2), &[], at(9000));
        assert_eq!(switches.last_heard("rail0").unwrap().name, "leaf-a");
        assert!(switches.on_name("rail0", at(110)).is_empty());

        let mut switches = on_leaf_a();
        switches.update(&link(3), &[from("leaf-a"), from("leaf-b")], at(110));
        assert_eq!(switches.on_link(&link(3), &[], at(110)), ["leaf-b"]);
        switches.update(&link(3), &[], at(230 + 600));
        assert_eq!(switches.last_heard("rail0"), None);
    }

    #[test]
    fn after_a_long_time_without_carrier_or_agent_the_last_switch_is_kept_for_show_only() {
        let (mut replugged, mut resumed) = (on_leaf_a(), on_leaf_a());
        replugged.update(&link(2), &[], at(110));
        resumed.resume(at(9000));
        for (mut switches, link) in [(replugged, link(3)), (resumed, link(1))] {
            switches.update(&link, &[], at(9000));
            assert_eq!(switches.last_heard("rail0").unwrap().name, "leaf-a");
            assert!(switches.on_link(&link, &[], at(9000)).is_empty());
            switches.update(&link, &[], at(9600));
            assert_eq!(switches.last_heard("rail0"), None);
        }
    }

    #[test]
    fn a_flood_of_forged_frames_neither_replaces_the_switch_nor_lasts() {
        let mut switches = on_leaf_a();
        let forge = |number| LldpFrame {
            time_to_live: at(65535),
            ..from(&format!("forged-{number}"))
        };
        switches.update(&link(1), &Vec::from_iter((0..99).map(forge)), at(101));
        assert_eq!(switches.on_link(&link(1), &[], at(101)).len(), 4);
        assert_eq!(switches.last_heard("rail0").unwrap().name, "leaf-a");
        assert!(switches.on_link(&link(1), &[], at(701)).is_empty());
    }

    #[test]
    fn a_forged_farewell_makes_no_room_for_another_switch() {
        let mut switches = on_leaf_a();
        let [farewell, brief] = [0, 1].map(|seconds| LldpFrame {
            time_to_live: at(seconds),
            ..from("leaf-a")
        });
        switches.update(&link(1), &[farewell, brief], at(101));
        switches.update(&link(1), &[from("leaf-b")], at(110));
        assert_eq!(
            switches.on_link(&link(1), &[], at(110)),
            ["leaf-a", "leaf-b"]
        );
    }

    #[test]
    fn a_vlan_on_a_bond_is_on_the_switches_of_the_bonds_ports() {
        let upper = |index, kind: &str, lower| Link {
            index,
            kind: Some(kind.into()),
            lower,
            ..Link::default()
        };
        let port = Link {
            controller: Some(7),
            ..link(1)
        };
        let links = [upper(8, "vlan", Some(7)), upper(7, "bond", None), port];
        assert_eq!(on_leaf_a().on_link(&links[0], &links, at(101)), ["leaf-a"]);
    }

    #[test]
    fn format_1_is_what_is_written_and_opens_in_another_boot_with_nothing_fresh() {
        let text = include_str!("../../tests/fixtures/switches-1.json");
        assert_eq!(
            record::encode(&on_leaf_a()).unwrap(),
            text.trim().as_bytes()
        );
        let directory = tempfile::tempdir().unwrap();
        on_leaf_a().keep(directory.path()).unwrap();
        let switches = Switches::read(directory.path()).unwrap();
        assert!(switches.on_link(&link(1), &[], at(0)).is_empty());
        assert_eq!(switches.last_heard("rail0").unwrap().port, "swp9");
    }
}
