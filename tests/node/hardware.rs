//! What the agent finds on the VM's PCIe switches, and VFs that change under it.

use std::fs;

use support::device_plugin::Resource;
use support::host::{self, SpareRail, Vf};
use support::node::wait_for_offer;
use support::operator::{Run, railyard};
use support::sh;

use crate::status::{deploy, start_agent};

#[test]
fn vfs_are_offered_by_the_gpus_of_their_switch_with_their_numa_node() {
    let (deployment, vfs) = (deploy(), Vf::all());
    fs::write("/run/devices.json", r#"{"nameBy": "gpu"}"#).unwrap();
    let _agent = start_agent(&deployment, "--device-config /run/devices.json");
    // Each NUMA node has one switch, with two GPUs on the buses after its NIC's.
    for (gpu, numa_node, bus, indexes) in [
        (0, 0, "43", [0, 2]),
        (1, 0, "43", [1, 3]),
        (2, 1, "83", [0, 2]),
        (3, 1, "83", [1, 3]),
    ] {
        let name = format!("railyard.cni/gpu{gpu}");
        wait_for_offer(&deployment.cluster, &name, [2, 2]);
        let expected = vfs
            .iter()
            .filter(|vf| &vf.address[5..7] == bus && indexes.contains(&vf.index));
        let devices = Resource::connect(kubelet::DIRECTORY, &name).devices();
        let found = devices
            .iter()
            .map(|device| (&device.id, device.topology.as_ref().unwrap().nodes[0].id));
        assert_eq!(
            Vec::from_iter(found),
            Vec::from_iter(expected.map(|vf| (&vf.address, numa_node)))
        );
    }
    let lines = [
        "NUMA node 1\n  0000:81:00.0 switch\n",
        "      0000:83:10.2 VF for gpu3\n",
        "    0000:85:00.0 gpu3",
    ];
    Run::from_command(&mut railyard("topology")).exits(0, &lines);
}

#[test]
fn vfs_that_vanish_appear_or_have_no_guid_are_followed_without_a_restart() {
    let (_spare, deployment, rail) = (SpareRail, deploy(), "railyard.cni/rail1");
    let (cluster, idle, on_host) = (&deployment.cluster, Vf::new(1, 1), Vf::new(1, 2));
    let guid = |vf: &Vf| host::snapshot()[&vf.address]["rdma"]["guid"].clone();
    [&idle, &on_host].into_iter().for_each(host::zero_guid);
    // The unbind leaves a lower uverbsN free.
    host::unbind(&Vf::new(1, 0));
    sh("ip link set rail1v1 up; ip address add 10.9.0.1/24 dev rail1v2; ip link set rail1v2 up");
    let agent = start_agent(&deployment, "");
    wait_for_offer(cluster, rail, [4, 2]);
    assert!(
        agent
            .log()
            .contains(&format!("{}: its node GUID is zero", idle.address))
    );
    assert_ne!(guid(&idle), "0000000000000000");
    assert_eq!(guid(&on_host), "0000000000000000");

    sh("echo 0 >/sys/class/net/rail1/device/sriov_numvfs");
    wait_for_offer(cluster, rail, [4, 0]);
    assert!(agent.log().contains("it has vanished"));
    sh("echo 6 >/sys/class/net/rail1/device/sriov_numvfs");
    wait_for_offer(cluster, rail, [6, 6]);
}
