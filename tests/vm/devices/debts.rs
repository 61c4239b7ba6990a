//! The VF comes back now, and the address later.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use support::host::{self, Vf};
use support::rig::{Rig, files_under};
use support::{Cluster, Pod, lab};

#[test]
fn with_the_api_server_down_the_vf_serves_the_next_pod_and_the_lease_goes_later() {
    let (rig, cluster, vf, pod, next) = (Rig::start(), Cluster::create(), Vf::new(0, 0), Pod::create(), Pod::create());
    let kubernetes = json!({"kubeconfig": cluster.kubeconfig()});
    let ipam = rig.ipam(&json!({"datastore": "kubernetes", "kubernetes": kubernetes, "timeout": 6}));
    let call = rig.call(&vf, &pod, &json!({"vlan": 240, "ipam": ipam}));
    call.add().ok();

    let kubeconfig = fs::read_to_string(cluster.kubeconfig()).unwrap();
    fs::write(cluster.kubeconfig(), kubeconfig.replace("10.0.2.2:6443", "127.0.0.1:9")).unwrap();
    call.del().ok();
    assert_eq!((host::snapshot(), cluster.holders().len()), (rig.before.clone(), 1));
    call.del().ok();
    let without_address = rig.call(&vf, &next, &json!({"ipam": {}}));
    without_address.add().ok();
    without_address.del().ok();

    fs::write(cluster.kubeconfig(), kubeconfig).unwrap();
    let next_call = call.pod(&next);
    next_call.add().ok();
    assert_eq!(cluster.holders(), [format!("default/{}/net1", next.name)]);
    next_call.del().ok();
    assert_eq!(cluster.holders(), [""; 0]);
    rig.assert_clean("at the end");
}

#[test]
fn an_ipam_that_keeps_no_record_of_its_own_is_sent_the_same_del_again() {
    let (rig, vf, pod, next, folder) =
        (Rig::start(), Vf::new(0, 1), Pod::create(), Pod::create(), tempfile::tempdir().unwrap());
    let [script, outage, calls, store] = ["flaky", "outage", "calls", "store"].map(|name| folder.path().join(name));
    let text = format!(
        "#!/bin/sh\n[ ! -e {outage:?} ] || exit 1\necho \"$CNI_COMMAND $CNI_ARGS\" >>{calls:?}\nexec {:?}\n",
        lab::upstream("host-local")
    );
    fs::write(&script, text).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let keys = json!({"cniVersion": "1.0.0", "ipam": {"type": "flaky", "subnet": "10.40.4.0/24", "dataDir": store}});
    let call = rig.call(&vf, &pod, &keys).env("CNI_PATH", folder.path());
    let held = || files_under(&store).iter().filter(|file| file.to_string_lossy().contains("10.40.4.")).count();
    let del_in_an_outage = || {
        fs::write(&outage, "").unwrap();
        call.del().ok();
        call.del().ok();
        fs::remove_file(&outage).unwrap();
        assert_eq!((host::snapshot(), held()), (rig.before.clone(), 1));
    };

    call.add().ok();
    del_in_an_outage();
    // The same owner again: paying its debt after this ADD would free the new address.
    call.add().ok();
    assert_eq!((held(), rig.files()), (1, vec![rig.journal(&vf)]));
    del_in_an_outage();

    call.clone().pod(&next).del().ok();
    assert_eq!(fs::read_to_string(&calls).unwrap().lines().last().unwrap(), format!("DEL {}", pod.arguments()));
    assert_eq!(held(), 0);
    rig.assert_clean("at the end");
}
