//! The command prints no credential, whatever is wrong with its kubeconfig.

use std::fs;

use support::Cluster;
use support::operator::{Run, railyard};
use support::secrets::{kubeconfigs, leak_in};

#[test]
fn no_token_is_printed() {
    let cluster = Cluster::create();
    let good = fs::read_to_string(cluster.kubeconfig()).unwrap();
    let mut seen = String::new();
    for is_named in [true, false] {
        let directory = tempfile::tempdir().unwrap();
        let (file, (token, kubeconfigs)) = (
            directory.path().join("config"),
            kubeconfigs(&good, &directory.path().join("token")),
        );
        for (kubeconfig, works) in kubeconfigs {
            fs::write(&file, &kubeconfig).unwrap();
            let mut command = railyard(&format!("ip release 10.40.0.1 -n {}", cluster.namespace));
            command
                .env("RUST_LOG", "trace")
                .env("PATH", "/usr/bin:/bin");
            if is_named {
                command.arg("--kubeconfig").arg(&file);
            } else {
                command.env("KUBECONFIG", &file);
            }
            let Run {
                status,
                stdout,
                stderr,
            } = Run::from_command(&mut command);
            seen.extend([stdout, stderr]);
            assert_eq!(leak_in(&seen, token), None, "{kubeconfig}");
            assert_eq!(status, i32::from(!works), "{kubeconfig}\n{seen}");
        }
    }
    assert!(
        seen.contains("is not a kubeconfig") && seen.contains("gave no credential"),
        "{seen}"
    );
}
