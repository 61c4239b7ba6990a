//! No credential reaches a reply, a log, a record or a Lease, at the most verbose level and whatever goes wrong.

use std::fs;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use support::rig::files_under;
use support::{Pod, sh};

use crate::rig::Rig;

const WRONG: &str = "Wr0ngSecretThatNoServerKnows";

fn helper(script: &str) -> Value {
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/sh", "args": ["-c", script]}})
}

/// A kubeconfig's user, and whether the server lets it in.
fn users(token: &str, token_file: &Path) -> Vec<(Value, bool)> {
    let printing = |status: Value| helper(&format!("echo '{}'", json!({"kind": "ExecCredential", "status": status})));
    // The helper is run for the certificate, for the token, and again for each request once that has expired.
    let breaking_after = |runs: u8| {
        let expired = json!({"status": {"token": token, "expirationTimestamp": "2001-01-01T00:00:00Z"}});
        let tally = token_file.with_extension(runs.to_string());
        helper(&format!(
            "echo >>{tally:?}; [ $(wc -l <{tally:?}) -le {runs} ] && echo '{expired}' || echo '\"{token}\"'"
        ))
    };
    vec![
        (json!({"token": token}), true),
        (json!({"tokenFile": token_file}), true),
        (printing(json!({"token": token})), true),
        (printing(json!({"token": token, "expirationTimestamp": "2001-01-01T00:00:00Z"})), true),
        (json!({"token": WRONG}), false),
        (json!({"token": format!("{WRONG}\n{token}")}), false),
        (json!({"token": [token]}), false),
        (json!(token), false),
        (json!({"username": "admin", "password": WRONG}), false),
        (json!({"client-certificate-data": WRONG, "client-key-data": token}), false),
        (json!({"auth-provider": {"name": "oidc", "config": {"id-token": WRONG}}}), false),
        (printing(json!({"token": format!("{WRONG}\u{7f}")})), false),
        (printing(json!({"token": token, "expirationTimestamp": token})), false),
        (helper(&format!("echo '\"{token}\"'")), false),
        (helper(&format!("echo {token}; exit 1")), false),
        (breaking_after(1), false),
        (breaking_after(2), false),
    ]
}

#[test]
fn no_token_is_logged_printed_or_stored() {
    let (rig, pod) = (Rig::on_cluster(), Pod::create());
    // The call log is kept only where its folder exists, and other tests are to run without.
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    let logs = Path::new("/var/log");
    sh("mount -t tmpfs logs /var/log; mkdir /var/log/railyard");

    let good = fs::read_to_string(rig.kubeconfig()).unwrap();
    let (start, rest) = good.split_once("{token: ").unwrap();
    let token = &rest[..32];
    fs::write(rig.path("token"), format!("{token}\n")).unwrap();
    let mut kubeconfigs: Vec<(String, bool)> = users(token, &rig.path("token"))
        .into_iter()
        .map(|(user, works)| (format!("{start}{user}}}]"), works))
        .collect();
    kubeconfigs.extend([
        (good[..good.len() - 3].to_owned(), false),
        (good.replace("https://127.0.0.1:6443", &format!("https://admin:{WRONG}@127.0.0.1:9")), false),
    ]);

    let mut seen = String::new();
    for (number, (kubeconfig, works)) in kubeconfigs.into_iter().enumerate() {
        fs::write(rig.kubeconfig(), &kubeconfig).unwrap();
        let log_file = (number % 2 == 0).then(|| logs.join("ipam.log"));
        let keys = json!({
            "range": "10.40.0.0/24", "log_level": "debug", "log_file": log_file, "etcd_password": WRONG,
            "timeout": if works { 20 } else { 1 }, "dataDir": logs.join(number.to_string()),
        });
        let call = rig.call(&keys, &pod).env("RUST_LOG", "trace").env("RUST_BACKTRACE", "full");
        let added = call.add();
        assert_eq!(added.succeeded, works, "{kubeconfig}\n{added:?}");
        seen += &format!("{added:?} {:?}", rig.cluster().leases());
        seen.extend(files_under(logs).iter().map(|file| fs::read_to_string(file).unwrap()));
        seen += &format!("{:?} {:?}", call.run("STATUS"), call.del());
        let leak = [token, WRONG].into_iter().find_map(|secret| seen.find(secret));
        assert_eq!(leak.map(|at| &seen[seen.floor_char_boundary(at.saturating_sub(300))..at]), None, "{kubeconfig}");
    }
    for sign_of_logging in
        ["DEBUG", "POST /apis/", "401 Unauthorized", "no new credential", r#""verb":"ADD""#, r#""isGiven":true"#]
    {
        assert!(seen.contains(sign_of_logging), "{sign_of_logging}");
    }
}
