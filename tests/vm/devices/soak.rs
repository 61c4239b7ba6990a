//! Random ADDs, DELs and dying namespaces over all eight VFs, eight at once. `RAILYARD_SOAK` is their number.
//!
//! The kernel returns a dead namespace's RDMA device under no lock, so it can trade its `uverbsN` with one that is
//! moving. In the first half each death takes the plugins' lock, so no number may change. In the second some may, and
//! still no pod may get another than it was given.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Mutex;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::rig::{Rig, address_in, link_in, scale};
use support::{Invocation, Pod, in_parallel, wait_until};

use super::allocated_files::record_allocation;
use super::hardware::{unbind, uverbs};

struct Attachment {
    pod: Pod,
    vf: usize,
    call: Invocation,
    result: Value,
    mac: String,
    uverbs: String,
}

#[derive(Default)]
struct Pods {
    live: Vec<Attachment>,
    dead: Vec<Attachment>,
}

struct Soak {
    rig: Rig,
    vfs: Vec<Vf>,
    pods: Mutex<Pods>,
    /// What each VF's pods are given.
    given: Vec<String>,
    may_trade: bool,
}

impl Soak {
    fn operate(&self, number: u64) -> &'static str {
        let random =
            sandbox::digest(&[&scale("RAILYARD_SEED", 4).to_string(), &number.to_string()]);
        let roll =
            |die: u32, sides: usize| usize::from((random >> (8 * die)).to_le_bytes()[0]) % sides;
        let take = |list: fn(&mut Pods) -> &mut Vec<Attachment>| {
            let mut pods = self.pods.lock().unwrap();
            let list = list(&mut pods);
            (!list.is_empty()).then(|| list.swap_remove(roll(1, list.len())))
        };
        match roll(0, 10) {
            0..2 if let Some(live) = take(|pods| &mut pods.live) => {
                self.del_live(&live);
                "DEL"
            }
            2..5 if let Some(live) = take(|pods| &mut pods.live) => {
                self.destroy(&live);
                self.pods.lock().unwrap().dead.push(live);
                "death"
            }
            5..7 if let Some(dead) = take(|pods| &mut pods.dead) => {
                dead.call.del().ok();
                "late DEL"
            }
            _ => self.add(number, roll(2, 8), roll(3, 4094) + 1),
        }
    }

    fn destroy(&self, live: &Attachment) {
        if self.may_trade {
            return live.pod.netns.destroy();
        }
        // An ADD for this VF holds the namespace while it looks, and must not then move the device itself.
        let (runtime, vf) = (support::runtime(), &self.vfs[live.vf]);
        let _device = runtime
            .block_on(vf::DeviceLock::acquire(&vf.address.parse().unwrap()))
            .unwrap();
        let _node = runtime.block_on(vf::lock_uverbs_numbers()).unwrap();
        live.pod.netns.destroy();
        wait_until("the RDMA device is back", || {
            vf.rdma_device().is_some() && uverbs(vf).is_some()
        });
    }

    /// Nothing that happened to other pods may have touched this one.
    fn del_live(&self, live: &Attachment) {
        assert_eq!(uverbs(&self.vfs[live.vf]).unwrap(), live.uverbs);
        assert_eq!(
            link_in(&live.pod, "net1")
                .unwrap()
                .mac()
                .unwrap()
                .to_string(),
            live.mac
        );
        live.call.check(&live.result).ok();
        live.call.del().ok();
    }

    fn add(&self, number: u64, first_choice: usize, vlan: usize) -> &'static str {
        let is_free = |vf: &usize| {
            self.pods
                .lock()
                .unwrap()
                .live
                .iter()
                .all(|live| live.vf != *vf)
        };
        let vf = (first_choice..first_choice + 3)
            .map(|vf| vf % 8)
            .find(is_free)
            .unwrap_or(first_choice);
        let (pod, mac) = (
            Pod::create(),
            format!(
                "02:40:00:00:{:02x}:{:02x}",
                number >> 8 & 0xff,
                number & 0xff
            ),
        );
        let keys = json!({"mac": mac, "vlan": vlan, "mtu": 1400, "readyTimeoutMs": 30_000});
        let call = self.rig.call(&self.vfs[vf], &pod, &keys);
        let reply = call.add();
        if !reply.succeeded {
            let is_renumbered = self.may_trade && reply.body["msg"].to_string().contains("uverbs");
            reply.refused(
                11,
                &[if is_renumbered {
                    "device plugin"
                } else {
                    "holds"
                }],
            );
            call.del().ok();
            return if is_renumbered {
                "ADD refused: renumbered"
            } else {
                "ADD refused: in use"
            };
        }
        let mut pods = self.pods.lock().unwrap();
        assert!(
            pods.live
                .iter()
                .all(|live| live.vf != vf && address_in(&live.result) != address_in(&reply.body))
        );
        pods.live.push(Attachment {
            pod,
            vf,
            call,
            result: reply.body,
            mac,
            uverbs: self.given[vf].clone(),
        });
        "ADD"
    }

    /// Runs these operations, and ends every pod.
    fn run(&mut self, numbers: std::ops::Range<u64>) {
        let mut counts = BTreeMap::<&str, u32>::new();
        for operation in in_parallel(8, numbers, |number| self.operate(number)) {
            *counts.entry(operation).or_default() += 1;
        }
        eprintln!("{counts:?}");
        assert!(counts["ADD"] > 0 && counts["death"] > 0);
        let Pods { live, dead } = std::mem::take(self.pods.get_mut().unwrap());
        in_parallel(8, &live, |live| self.del_live(live));
        in_parallel(8, &dead, |dead| dead.call.del().ok());
    }
}

#[test]
fn the_host_ends_as_it_began() {
    let (rig, vfs, count) = (Rig::start(), Vf::all(), scale("RAILYARD_SOAK", 80));
    let given: Vec<String> = vfs.iter().map(|vf| uverbs(vf).unwrap()).collect();
    let notes: Vec<_> = vfs
        .iter()
        .zip(&given)
        .map(|(vf, uverbs)| record_allocation(&rig, vf, uverbs))
        .collect();
    let mut soak = Soak {
        rig,
        vfs,
        pods: Mutex::default(),
        given,
        may_trade: false,
    };
    soak.run(0..count / 2);
    assert_eq!(host::snapshot(), soak.rig.before);

    soak.may_trade = true;
    soak.run(count / 2..count);
    let mut now: Vec<String> = soak.vfs.iter().map(|vf| uverbs(vf).unwrap()).collect();
    if now != soak.given {
        eprintln!("the VFs have traded their numbers, to {now:?}, and are rebound");
        let (mut traded, mut before) = (host::snapshot(), soak.rig.before.clone());
        traded
            .values_mut()
            .chain(before.values_mut())
            .for_each(|state| _ = state["rdma"]["uverbs"].take());
        now.sort();
        assert_eq!((traded, &now), (before, &soak.given));
        soak.vfs.iter().for_each(unbind);
        soak.vfs.iter().for_each(host::bind);
    }
    notes.iter().for_each(|note| fs::remove_file(note).unwrap());
    soak.rig.assert_clean("after the soak");
}
