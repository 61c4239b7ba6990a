//! No credential reaches a reply, a log, a record or a Lease, at the most verbose level and whatever goes wrong.

use std::fs;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use serde_json::json;
use support::rig::files_under;
use support::secrets::{WRONG, kubeconfigs, leak_in};
use support::{Pod, sh};

use crate::rig::Rig;

#[test]
fn no_token_is_logged_printed_or_stored() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    // The call log is kept only where its directory exists, and other tests are to run without.
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    let logs = Path::new("/var/log");
    sh("mount -t tmpfs logs /var/log; mkdir /var/log/railyard");

    let good = fs::read_to_string(rig.kubeconfig()).unwrap();
    let (token, kubeconfigs) = kubeconfigs(&good, &rig.path("token"));

    let mut seen = String::new();
    for (number, (kubeconfig, works)) in kubeconfigs.into_iter().enumerate() {
        fs::write(rig.kubeconfig(), &kubeconfig).unwrap();
        let log_file = (number % 2 == 0).then(|| logs.join("ipam.log"));
        let keys = json!({
            "range": "10.40.0.0/24", "log_level": "debug", "log_file": log_file, "etcd_password": WRONG,
            "timeout": if works { 20 } else { 1 }, "dataDir": logs.join(number.to_string()),
        });
        let call = rig
            .call(&keys, &pod)
            .env("RUST_LOG", "trace")
            .env("RUST_BACKTRACE", "full");
        let added = call.add();
        assert_eq!(added.succeeded, works, "{kubeconfig}\n{added:?}");
        seen += &format!("{added:?} {:?}", rig.cluster().leases());
        seen.extend(
            files_under(logs)
                .iter()
                .map(|file| fs::read_to_string(file).unwrap()),
        );
        seen += &format!("{:?} {:?}", call.run("STATUS"), call.del());
        assert_eq!(leak_in(&seen, token), None, "{kubeconfig}");
    }
    for sign_of_logging in [
        "DEBUG",
        "POST /apis/",
        "401 Unauthorized",
        "no new credential",
        r#""verb":"ADD""#,
        r#""isGiven":true"#,
    ] {
        assert!(seen.contains(sign_of_logging), "{sign_of_logging}");
    }
}
