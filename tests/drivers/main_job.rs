//! ADD, traffic, CHECK and DEL, a kill in the middle, and the device plugin's offer, under every personality.
//!
//! One kill point in `RAILYARD_KILL_STRIDE` is run, and the commit decides which.

use std::fs;

use serde_json::{Value, json};
use support::device_plugin::files;
use support::host::{self, Vf};
use support::kill::{self, Ending};
use support::operator::Deployment;
use support::rig::{Rig, link_in, merged};
use support::{Pod, wait_until};

use crate::card::{self, Attached, DevicePlugin, GUID};

struct Job {
    rig: Rig,
    /// What the pods ask for that every VF of the card can do.
    keys: Value,
    /// What only one of them may ask for.
    identity: Value,
    has_rdma: bool,
}

impl Job {
    fn run(&self) {
        self.attach_two_pods();
        for verb in ["ADD", "DEL"] {
            self.kill(verb);
        }
        self.offer();
    }

    fn attach_two_pods(&self) {
        let first = Attached::new(
            &self.rig,
            &Vf::new(0, 0),
            &merged(self.keys.clone(), &self.identity),
        );
        let second = Attached::new(&self.rig, &Vf::new(1, 0), &self.keys);
        first.ping(&second);
        for Attached { pod, result, .. } in [&first, &second] {
            let link = link_in(pod, "net1").unwrap();
            assert!(
                link.has_carrier && result["interfaces"][0]["mtu"] == link.mtu,
                "{link:?} {result}"
            );
            assert_eq!(
                pod.netns.enter(host::rdma_devices).len(),
                usize::from(self.has_rdma)
            );
        }
        first.detach();
        // The second ends as a pod does whose runtime has lost it.
        second.pod.crash();
        second.call.del().ok();
        self.rig.assert_clean("after DEL");
    }

    fn kill(&self, verb: &str) {
        let (vf, keys) = (Vf::new(0, 1), merged(self.keys.clone(), &self.identity));
        let (stride, offset) = kill::stride_and_offset(7);
        for (round, step) in (offset..).step_by(stride).enumerate() {
            let pod = Pod::create();
            let call = self.rig.call(&vf, &pod, &keys);
            if verb == "DEL" {
                call.add().ok();
            }
            let ending = kill::before_step(&call, verb, step);
            if round % 2 == 1 {
                pod.netns.destroy();
            }
            let reply = call.del();
            self.rig.assert_clean(&format!(
                "after {verb} step {step} ({ending:?}) and DEL: {reply:?}"
            ));
            if let Ending::Finished { succeeded } = ending {
                assert!(succeeded && round > 0);
                return;
            }
        }
    }

    fn offer(&self) {
        let selectors = json!({"pfNames": ["rail0"], "isRdma": self.has_rdma});
        let config = json!({"resourceList": [{"resourcePrefix": "railyard.cni", "resourceName": "rail", "selectors": selectors}]});
        fs::write("/run/devices.json", config.to_string()).unwrap();
        let deployment = Deployment::installed();
        let plugin = DevicePlugin::start(&deployment, "--device-config /run/devices.json");
        plugin.wait_for_health("rail", [true; 4]);
        let vf = Vf::new(0, 2);
        let given = plugin.resource("rail").allocate(&[&vf.address]).unwrap();
        let uverbs = self.rig.before[&vf.address]["rdma"]["uverbs"]
            .as_str()
            .map(|name| format!("/dev/infiniband/{name}"));
        assert_eq!(
            files(&given)
                .into_iter()
                .find(|file| file.contains("uverbs")),
            uverbs.as_deref()
        );
        card::set("unplugged", "1");
        plugin.wait_for_health("rail", [false; 4]);
        wait_until("the agent names the cable", || {
            plugin.agent.log().contains("check its cable")
        });
    }
}

fn on_ethernet(rig: Rig, keys: Value) -> Job {
    Job {
        rig,
        keys,
        identity: json!({"mac": "02:40:00:00:00:02"}),
        has_rdma: true,
    }
}

#[test]
fn mlx5_on_ethernet() {
    let keys = json!({
        "vlan": 240, "min_tx_rate": 10, "max_tx_rate": 100, "spoofchk": "on", "trust": "on",
        "link_state": "enable", "mtu": 1400, "rdma": {"tos": 106},
    });
    on_ethernet(card::prepared("mlx5"), keys).run();
}

#[test]
fn mlx5_in_switchdev_mode() {
    card::prepared("switchdev");
    card::bridge();
    let keys = json!({"vlan": 0, "spoofchk": "off", "trust": "off", "max_tx_rate": 100, "link_state": "auto"});
    on_ethernet(Rig::start(), keys).run();
}

#[test]
fn mlx5_on_the_host_of_a_dpu() {
    on_ethernet(
        card::prepared("dpu"),
        json!({"vlan": 0, "spoofchk": "off", "trust": "off", "mtu": 1400}),
    )
    .run();
}

fn on_infiniband(parameters: &str) {
    let rig = card::prepared(&format!("infiniband kernel_ipoib=1 {parameters}"));
    Job {
        rig,
        keys: json!({"mtu": 2000}),
        identity: json!({"guid": GUID}),
        has_rdma: true,
    }
    .run();
}

#[test]
fn mlx5_on_infiniband_before_linux_6_17() {
    on_infiniband("ipoib_follows=0");
}

#[test]
fn mlx5_on_infiniband_since_linux_6_17() {
    on_infiniband("ipoib_follows=1");
}

#[test]
fn intel() {
    let keys = json!({"vlan": 240, "trust": "on", "mtu": 1400, "rdma": {"isolation": "off"}});
    Job {
        has_rdma: false,
        ..on_ethernet(card::prepared("intel reset_ms=150"), keys)
    }
    .run();
}

#[test]
fn broadcom() {
    on_ethernet(
        card::prepared("broadcom"),
        json!({"vlan": 240, "vlanProto": "802.1ad", "mtu": 1400}),
    )
    .run();
}
