//! The VF comes back now, and the address later.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use support::host::{self, Vf};
use support::rig::{Rig, files_under};
use support::{Cluster, Invocation, Pod, Reply, lab, wait_until};

#[test]
fn with_the_api_server_down_the_vf_serves_the_next_pod_and_the_lease_goes_later() {
    let (rig, cluster, vf, pod, next) = (
        Rig::start(),
        Cluster::create(),
        Vf::new(0, 0),
        Pod::create(),
        Pod::create(),
    );
    let kubernetes = json!({"kubeconfig": cluster.kubeconfig()});
    let ipam =
        rig.ipam(&json!({"datastore": "kubernetes", "kubernetes": kubernetes, "timeout": 6}));
    let call = rig.call(&vf, &pod, &json!({"vlan": 240, "ipam": ipam}));
    call.add().ok();

    let kubeconfig = fs::read_to_string(cluster.kubeconfig()).unwrap();
    fs::write(
        cluster.kubeconfig(),
        kubeconfig.replace("10.0.2.2:6443", "127.0.0.1:9"),
    )
    .unwrap();
    call.del().ok();
    assert_eq!(
        (host::snapshot(), cluster.holders().len()),
        (rig.before.clone(), 1)
    );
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
fn eight_rails_are_torn_down_in_20_s_while_the_api_server_is_silent_and_no_address_is_lost() {
    let (rig, cluster, pod, next) = (
        Rig::start(),
        Cluster::create(),
        Pod::create(),
        Pod::create(),
    );
    let ipam = rig.ipam(
        &json!({"datastore": "kubernetes", "kubernetes": {"kubeconfig": cluster.kubeconfig()}}),
    );
    let rail = |(number, vf): (usize, &Vf)| {
        rig.call(vf, &pod, &json!({"ipam": ipam}))
            .ifname(&format!("net{number}"))
    };
    let rails: Vec<Invocation> = (1..).zip(&Vf::all()).map(rail).collect();
    rails.iter().for_each(|rail| _ = rail.add().ok());

    // The kernel accepts its connections, and nothing answers them.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = fs::read_to_string(cluster.kubeconfig()).unwrap();
    let elsewhere = kubeconfig.replace("10.0.2.2:6443", &silent.local_addr().unwrap().to_string());
    fs::write(cluster.kubeconfig(), elsewhere).unwrap();
    // What the DELs say that they waited: the VM's own speed is no part of that.
    let waited = |reply: Reply| -> u64 {
        let waits = reply
            .log
            .split("no answer in ")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap().parse::<u64>());
        assert!(reply.succeeded, "{reply:?}");
        waits.map(Result::unwrap).max().unwrap()
    };
    for run in ["first", "second"] {
        let milliseconds: u64 = rails.iter().rev().map(|rail| waited(rail.del())).sum();
        assert!(
            milliseconds <= 10_000,
            "the {run} run waited {milliseconds} ms"
        );
        assert_eq!(
            (host::snapshot(), cluster.holders().len()),
            (rig.before.clone(), 8)
        );
    }

    fs::write(cluster.kubeconfig(), kubeconfig).unwrap();
    wait_until("later calls have finished every pending release", || {
        rails[0].clone().pod(&next).del().succeeded && rig.files().is_empty()
    });
    assert_eq!(cluster.holders(), [""; 0]);
}

#[test]
fn a_sandbox_that_fails_for_a_dead_token_leaves_no_pending_release() {
    let (rig, cluster, pod) = (Rig::start(), Cluster::create(), Pod::create());
    let kubeconfig = fs::read_to_string(cluster.kubeconfig()).unwrap();
    fs::write(
        cluster.kubeconfig(),
        kubeconfig.replace("token: ", "token: dead"),
    )
    .unwrap();
    let ipam = rig.ipam(
        &json!({"datastore": "kubernetes", "kubernetes": {"kubeconfig": cluster.kubeconfig()}}),
    );
    let rails = [0, 1].map(|rail| {
        rig.call(&Vf::new(rail, 0), &pod, &json!({"ipam": ipam}))
            .ifname(&format!("net{rail}"))
    });
    rails[0].add().refused(11, &["401"]);
    rails.iter().rev().for_each(|rail| _ = rail.del().ok());
    rig.assert_clean("after the runtime's DELs");
}

#[test]
fn an_ipam_that_keeps_no_record_of_its_own_is_sent_the_same_del_again() {
    let (rig, vf, pod, next, directory) = (
        Rig::start(),
        Vf::new(0, 1),
        Pod::create(),
        Pod::create(),
        tempfile::tempdir().unwrap(),
    );
    let [script, outage, calls, store] =
        ["flaky", "outage", "calls", "store"].map(|name| directory.path().join(name));
    let text = format!(
        "#!/bin/sh\n[ ! -e {outage:?} ] || exit 1\necho \"$CNI_COMMAND $CNI_ARGS\" >>{calls:?}\nexec {:?}\n",
        lab::upstream("host-local")
    );
    fs::write(&script, text).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
    let keys = json!({"cniVersion": "1.0.0", "ipam": {"type": "flaky", "subnet": "10.40.4.0/24", "dataDir": store}});
    let call = rig.call(&vf, &pod, &keys).env("CNI_PATH", directory.path());
    let held = || {
        files_under(&store)
            .iter()
            .filter(|file| file.to_string_lossy().contains("10.40.4."))
            .count()
    };
    let del_in_an_outage = || {
        fs::write(&outage, "").unwrap();
        call.del().ok();
        call.del().ok();
        fs::remove_file(&outage).unwrap();
        assert_eq!((host::snapshot(), held()), (rig.before.clone(), 1));
    };

    call.add().ok();
    del_in_an_outage();
    // The same owner again: finishing its pending release after this ADD would free the new address.
    call.add().ok();
    assert_eq!((held(), rig.files()), (1, vec![rig.journal(&vf)]));
    del_in_an_outage();

    call.clone().pod(&next).del().ok();
    assert_eq!(
        fs::read_to_string(&calls).unwrap().lines().last().unwrap(),
        format!("DEL {}", pod.arguments())
    );
    assert_eq!(held(), 0);
    rig.assert_clean("at the end");
}
