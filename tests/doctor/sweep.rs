//! What a sweep does about VFs and PFs.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;

use nix::libc::O_NONBLOCK;
use serde_json::{Value, json};
use support::host::{PfAddresses, Vf, snapshot};
use support::operator::Deployment;
use support::{Invocation, Pod, sh, wait_until};

fn attachment(deployment: &Deployment, vf: &Vf, address: &str, pod: &Pod) -> Invocation {
    let ipam = json!({"type": "ipam-whereabouts-rs", "range": format!("{address}-{address}/24")});
    let config = json!({"cniVersion": "1.0.0", "name": "rail0", "deviceID": vf.address, "vlan": 240, "ipam": ipam});
    deployment.plugin("cni-sriov-rdma", &config).pod(pod)
}

fn sweep(deployment: &Deployment, arguments: &str, status: i32) -> Vec<String> {
    let report = deployment
        .on_node(&format!("sweep --only node -o json {arguments}"))
        .json(status);
    let line = |outcome: &Value| {
        ["action", "subject"]
            .map(|key| outcome[key].as_str().unwrap())
            .join(" ")
    };
    report.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_sweep_gives_a_dead_pods_vf_back_and_keeps_the_pfs_addresses_from_pods() {
    let (deployment, before) = (Deployment::installed(), snapshot());
    let (dead, live, dead_vf, live_vf) =
        (Pod::create(), Pod::create(), Vf::new(0, 0), Vf::new(0, 1));
    attachment(&deployment, &dead_vf, "192.168.8.40", &dead)
        .add()
        .ok();
    // As a pod of another node would, it has the address that the second PF is about to get.
    attachment(&deployment, &live_vf, "192.168.9.1", &live)
        .add()
        .ok();
    let _addresses = PfAddresses::add();
    dead.netns.destroy();
    let links = format!("/sys/bus/pci/devices/{}/net", dead_vf.address);
    wait_until("the kernel has sent the VF home", || {
        fs::read_dir(&links).unwrap().next().is_some()
    });

    let restored = format!("restored {}", dead_vf.address);
    let (excluded, conflict) = ("excluded 192.168.8.1", "conflict 192.168.9.1");
    assert_eq!(
        sweep(&deployment, "--dry-run", 3),
        [&restored, "freed 192.168.8.40", excluded, conflict]
    );
    assert_ne!(snapshot()[&dead_vf.address], before[&dead_vf.address]);
    // The VF's own undo frees its address.
    assert_eq!(sweep(&deployment, "", 3), [&restored, excluded, conflict]);
    assert_eq!(
        deployment.cluster.holders(),
        [format!("default/{}/net1", live.name), "excluded".into()]
    );
    attachment(&deployment, &live_vf, "192.168.9.1", &live)
        .del()
        .ok();
    assert_eq!(snapshot(), before);

    // An exclusion goes when its PF has another address, and stays while it has none.
    sh("ip -4 address flush dev rail0");
    assert_eq!(sweep(&deployment, "", 0), ["excluded 192.168.9.1"]);
    sh("ip address add 192.168.8.2/24 dev rail0");
    assert_eq!(
        sweep(&deployment, "", 0),
        ["excluded 192.168.8.2", "freed 192.168.8.1"]
    );
}

#[test]
fn a_pfs_exclusion_leaves_an_address_space_with_its_last_network() {
    let (deployment, _addresses) = (Deployment::installed(), PfAddresses::add());
    let kubectl = |arguments: &str| {
        sh(&format!(
            "kubectl -n {} {arguments}",
            deployment.cluster.namespace
        ))
    };
    let ipam =
        json!({"type": "ipam-whereabouts-rs", "range": "192.168.8.0/24", "network_name": "test"});
    let config = json!({"cniVersion": "1.0.0", "type": "cni-sriov-rdma", "ipam": ipam});
    deployment
        .apply_nad(&json!({"metadata": {"name": "test"}, "spec": {"config": config.to_string()}}));
    sweep(&deployment, "", 0);
    assert_eq!(sweep(&deployment, "", 0), [""; 0]);
    let misspelled = config.to_string().replace("range", "rnage");
    deployment.apply_nad(&json!({"metadata": {"name": "test"}, "spec": {"config": misspelled}}));
    assert_eq!(sweep(&deployment, "", 0), [""; 0]);
    kubectl("get lease test.192.168.8.1");

    kubectl("delete network-attachment-definitions test");
    sh("ip -4 address flush dev rail0; ip -4 address flush dev rail1");
    assert_eq!(sweep(&deployment, "", 0).len(), 1);
    assert_eq!(
        kubectl("get leases -o jsonpath={..metadata.name}"),
        "192.168.8.1 192.168.9.1"
    );
}

#[test]
fn a_sweep_that_has_read_a_dead_pods_journal_spares_the_pod_that_has_taken_the_vf_since() {
    let (deployment, before, vf) = (Deployment::installed(), snapshot(), Vf::new(0, 2));
    let (dead, born) = (Pod::create(), Pod::create());
    attachment(&deployment, &vf, "192.168.8.40", &dead)
        .add()
        .ok();
    dead.crash();
    // With a pipe in the journal's place, the sweep stays in the middle of reading it for as long as the test likes.
    let journal = format!("/var/lib/cni/railyard/vf/{}.json", vf.address);
    let stale = fs::read(&journal).unwrap();
    sh(&format!("mv {journal} {journal}.kept; mkfifo {journal}"));
    let call = attachment(&deployment, &vf, "192.168.8.40", &born);
    let result = thread::scope(|scope| {
        let birth = scope.spawn(|| {
            let mut pipe = None;
            wait_until("the sweep reads the journal", || {
                pipe = OpenOptions::new()
                    .write(true)
                    .custom_flags(O_NONBLOCK)
                    .open(&journal)
                    .ok();
                pipe.is_some()
            });
            fs::rename(format!("{journal}.kept"), &journal).unwrap();
            let result = call.add().ok();
            pipe.unwrap().write_all(&stale).unwrap();
            result
        });
        assert_eq!(sweep(&deployment, "", 0), [""; 0]);
        birth.join().unwrap()
    });
    call.check(&result).ok();
    call.del().ok();
    assert_eq!(snapshot(), before);
}
