//! Each fault is named with its node, rail and switch port: by `railyard fabric`, by an alert, and by `doctor job`.

use std::thread::sleep;
use std::time::Duration;

use support::{sh, wait_until};

use crate::job::Job;
use crate::monitoring::{FAULTS_PANEL, queries_of};
use crate::prometheus::Prometheus;
use crate::site::Site;

pub fn a_healthy_job_has_no_finding(site: &Site) {
    let alike = [
        "all 2 pods have rail1",
        "MTU 1500",
        "RoCE v2 over IPv4",
        "no limit on locked memory",
        "all 4 interfaces pass",
    ];
    eprintln!(
        "{}",
        site.deployment
            .as_administrator("doctor job/worker")
            .exits(0, &alike)
    );
    site.deployment
        .as_administrator("fabric test --node gpu-1,gpu-2")
        .exits(0, &["28 of 28 pairs"]);
}

/// Only RoCE's packets are lost, so no probe can show it.
pub fn growing_error_counters_are_named(site: &Site, job: &Job) {
    let leaf = site.switches.leaf(1, 1);
    leaf.drop_frames(&[12], "udp dport 4791 numgen inc mod 200 0");
    let perftest = r#"railyard env net2 -- sh -c "ib_write_bw -F -n 100000 -t 4 -d \${UCX_NET_DEVICES%:*} -x \$NCCL_IB_GID_INDEX \$1" -"#;
    job.exec(1, &format!("{perftest} >/tmp/log 2>&1 & until grep -q :4853 /proc/net/tcp /proc/net/tcp6; do sleep 1; done"));
    job.exec(0, &format!("{perftest} worker-1 >/tmp/log 2>&1 &"));
    wait_until("doctor sees the counters grow", || {
        let printed = site
            .deployment
            .as_administrator("doctor job/worker")
            .exits(0, &[]);
        printed.contains("on gpu-2 rail1 (leaf-d port swp12), has counted")
            || printed.contains("on gpu-1 rail1 (leaf-b port swp11), has counted")
    });
    leaf.pass_frames();
    (0..2).for_each(|rank| _ = job.exec(rank, "pkill ib_write_bw || true"));
}

/// `trouble` is as for [`Site::wait_for`], and `place` is in each of the three messages.
#[track_caller]
fn assert_named(
    site: &Site,
    prometheus: &Prometheus,
    trouble: &str,
    alert: &str,
    [place, in_alert]: [&str; 2],
) {
    site.wait_for(&[trouble]);
    eprintln!(
        "{}",
        site.deployment
            .as_administrator("fabric")
            .exits(3, &[place])
    );
    eprintln!(
        "{}",
        site.deployment
            .as_administrator("doctor job/worker")
            .exits(3, &["default/worker-", place])
    );
    let start = format!("{alert}: {in_alert}");
    wait_until(&format!("{start} fires"), || {
        prometheus
            .alerts()
            .iter()
            .any(|own| own.starts_with(&start))
    });
    eprintln!("{:?}", prometheus.alerts());
    assert_eq!(
        prometheus
            .query(&queries_of(|title| title == FAULTS_PANEL)[0])
            .len(),
        1
    );
}

fn wait_for_offer(node: &str, rail: &str, count: &str) {
    let allocatable = format!(
        r"kubectl get node {node} -o 'jsonpath={{.status.allocatable.railyard\.cni/{rail}}}'"
    );
    wait_until(&format!("{node} offers {count} of {rail}"), || {
        sh(&allocatable) == count
    });
}

pub fn a_pulled_cable_is_named(site: &Site, prometheus: &Prometheus) {
    site.switches.leaf(0, 1).netns.sh("ip link set swp11 down");
    site.machines[0].set_carrier(1, "off");
    let place = "gpu-1 rail1 (leaf-b port swp11) has no carrier";
    assert_named(
        site,
        prometheus,
        "gpu-1 rail1 no-carrier",
        "RailyardPortDown",
        [place; 2],
    );
}

/// Puts the pulled cable into the other rail's leaf.
pub fn a_wrong_leaf_is_named(site: &Site, prometheus: &Prometheus) {
    let (machine, [wrong, right]) = (
        &site.machines[0],
        [0, 1].map(|rail| site.switches.leaf(0, rail)),
    );
    machine.set_carrier(1, "on");
    site.switches.plug(Some(&right.netns), "swp11", wrong, 9);
    let place = "gpu-1 rail1 is on leaf-a port swp9, but the other 3 nodes of its group have rail1 on leaf-b";
    assert_named(
        site,
        prometheus,
        "gpu-1 rail1 miscabled*",
        "RailyardPortMiscabled",
        [place, "gpu-1 rail1 (leaf-a port swp9)"],
    );
    machine.set_carrier(1, "off");
    sleep(Duration::from_secs(5));
    machine.set_carrier(1, "on");
    site.switches
        .plug(Some(&wrong.netns), "swp9", right, machine.port);
    site.wait_for(&[]);
}

pub fn a_small_mtu_is_named(site: &Site, prometheus: &Prometheus) {
    let leaf = site.switches.leaf(1, 0);
    leaf.netns.sh("ip link set swp12 mtu 1300");
    let place = "gpu-2 rail0 (leaf-c port swp12)";
    assert_named(
        site,
        prometheus,
        "gpu-2 rail0 small-mtu*",
        "RailyardPortSmallMtu",
        [place; 2],
    );
    wait_for_offer("gpu-2", "rail0", "0");
    assert!(sh("kubectl describe node gpu-2").contains(&format!("{place} passes small packets")));
    leaf.netns.sh("ip link set swp12 mtu 1500");
    site.wait_for(&[]);
    wait_for_offer("gpu-2", "rail0", "4");
}
