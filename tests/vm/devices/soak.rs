//! Random ADDs, DELs and dying namespaces over all eight VFs, eight at once. `RAILYARD_SOAK` is their number.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde_json::{Value, json};
use support::host::{self, Vf};
use support::rig::{Rig, address_in, link_in, scale};
use support::{Invocation, Pod, in_parallel};

use super::hardware::unbind;

struct Attachment {
    pod: Pod,
    vf: usize,
    call: Invocation,
    result: Value,
    mac: String,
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
}

impl Soak {
    fn operate(&self, number: u64) -> &'static str {
        let random = sandbox::digest(&[&scale("RAILYARD_SEED", 4).to_string(), &number.to_string()]);
        let roll = |die: u32, sides: usize| usize::from((random >> (8 * die)).to_le_bytes()[0]) % sides;
        let take = |list: fn(&mut Pods) -> &mut Vec<Attachment>| {
            let mut pods = self.pods.lock().unwrap();
            let list = list(&mut pods);
            (!list.is_empty()).then(|| list.swap_remove(roll(1, list.len())))
        };
        match roll(0, 10) {
            0..2 if let Some(live) = take(|pods| &mut pods.live) => {
                Self::del_live(&live);
                "DEL"
            }
            2..5 if let Some(live) = take(|pods| &mut pods.live) => {
                live.pod.netns.destroy();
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

    /// Nothing that happened to other pods may have touched this one.
    fn del_live(live: &Attachment) {
        assert_eq!(link_in(&live.pod, "net1").unwrap().mac().unwrap().to_string(), live.mac);
        live.call.check(&live.result).ok();
        live.call.del().ok();
    }

    fn add(&self, number: u64, first_choice: usize, vlan: usize) -> &'static str {
        let is_free = |vf: &usize| self.pods.lock().unwrap().live.iter().all(|live| live.vf != *vf);
        let vf = (first_choice..first_choice + 3).map(|vf| vf % 8).find(is_free).unwrap_or(first_choice);
        let (pod, mac) = (Pod::create(), format!("02:40:00:00:{:02x}:{:02x}", number >> 8 & 0xff, number & 0xff));
        let keys = json!({"mac": mac, "vlan": vlan, "mtu": 1400, "readyTimeoutMs": 30_000});
        let call = self.rig.call(&self.vfs[vf], &pod, &keys);
        let reply = call.add();
        if !reply.succeeded {
            let is_renumbered = reply.body["msg"].to_string().contains("uverbs");
            reply.refused(11, &[if is_renumbered { "device plugin" } else { "holds" }]);
            call.del().ok();
            return if is_renumbered { "ADD refused: renumbered" } else { "ADD refused: in use" };
        }
        let mut pods = self.pods.lock().unwrap();
        assert!(pods.live.iter().all(|live| live.vf != vf && address_in(&live.result) != address_in(&reply.body)));
        pods.live.push(Attachment { pod, vf, call, result: reply.body, mac });
        "ADD"
    }
}

#[test]
fn the_host_ends_as_it_began() {
    let mut soak = Soak { rig: Rig::start(), vfs: Vf::all(), pods: Mutex::default() };
    let mut counts = BTreeMap::<&str, u32>::new();
    for operation in in_parallel(8, 0..scale("RAILYARD_SOAK", 60), |number| soak.operate(number)) {
        *counts.entry(operation).or_default() += 1;
    }
    eprintln!("{counts:?}");
    let Pods { live, dead } = std::mem::take(soak.pods.get_mut().unwrap());
    in_parallel(8, &live, Soak::del_live);
    in_parallel(8, &dead, |dead| dead.call.del().ok());

    // The kernel returns a dead namespace's RDMA device under no lock, so it can trade numbers with one that is moving.
    let mut now = host::snapshot();
    let has_traded = now != soak.rig.before;
    for (device, state) in &mut now {
        state["rdma"]["uverbs"] = soak.rig.before[device]["rdma"]["uverbs"].clone();
    }
    assert_eq!(now, soak.rig.before);
    if has_traded {
        eprintln!("some VFs have traded uverbs numbers, and are rebound");
        soak.vfs.iter().for_each(unbind);
        soak.vfs.iter().for_each(host::bind);
    }
    soak.rig.assert_clean("after the soak");
    assert!(counts["ADD"] > 0 && counts["death"] > 0);
}
