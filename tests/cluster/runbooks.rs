//! The runbooks that need a whole cluster, as they are written. Removing Railyard comes last, as the names sort.

use std::fs;

use kube::ResourceExt;
use support::node::pods::RunningPod;
use support::node::{BIN_DIR, node, wait_for_both_rails};
use support::{manual, sh, wait_until};

use crate::site::{Site, type_in};

#[test]
fn a_new_rack_takes_one_edit_and_removing_railyard_waits_for_the_pods_and_leaves_only_leases() {
    let site = Site::installed();
    let [apply, verify] = &manual::commands("docs/operate.md", "## A new rack")[..] else {
        panic!()
    };
    type_in(
        r#"tor=$(grep '"tor-c"' docs/operate.md); sed -i "/\"tors\": \[/a\            $tor" conf-examples/two-rails.nad.yaml"#,
    );
    type_in(apply);
    sh("ip address add 192.168.10.1/24 dev rail0; ip address del 192.168.8.1/24 dev rail0");
    let tor = || {
        node(&site.jobs)
            .labels()
            .get("tor.railyard.cni/rail0")
            .cloned()
    };
    wait_until("the node is in the new rack", || {
        tor().as_deref() == Some("tor-c")
    });
    wait_for_both_rails(&site.jobs, [4, 4]);
    assert!(type_in(verify).contains("Faults: 0."));
    let pod = RunningPod::on_rails(&site.jobs, "in-new-rack", &["rail0"]);
    pod.wait_until_running();
    assert!(
        pod.exec("ip route get 192.168.8.77")
            .contains("via 192.168.10.30 dev net1")
    );

    let [clean, remove] = &manual::commands("docs/install.md", "## Removing Railyard")[..] else {
        panic!()
    };
    type_in(clean.lines().next().unwrap());
    let refusal = "cat /var/log/pods/railyard_*/uninstall/*.log 2>/dev/null || true";
    wait_until("the node refuses", || {
        sh(refusal).contains("delete default/in-new-rack first")
    });
    drop(pod);
    type_in(clean);
    type_in(remove);
    let directories =
        "/etc/cni /var/lib/cni /var/log /var/run/k8s.cni.cncf.io /var/lib/kubelet/device-plugins";
    assert_eq!(
        sh(&format!(
            "find {directories} -path /var/log/pods -prune -o -path /var/log/containers -prune -o -name '*railyard*' -print"
        )),
        ""
    );
    assert!(!fs::exists(format!("{BIN_DIR}/cni-sriov-rdma")).unwrap());
    assert!(
        node(&site.jobs)
            .labels()
            .keys()
            .all(|key| !key.contains("railyard"))
    );
    assert_eq!(site.railyard.holders(), ["excluded"; 2]);
}
