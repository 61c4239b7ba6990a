//! The plugins, the command and the agent reach any API server that Go's client reaches.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use support::operator::{Deployment, PLUGIN_KUBECONFIG, Run};
use support::{Pod, SpareServer, lab, sh};

use crate::network;

/// Each link of the chain has a key or a digest that not every TLS library verifies.
const CERTIFICATES: &str = "
    new() { openssl req -x509 -nodes -days 1 -sha512 -newkey ec -keyout $1.key -out $1.crt -subj /CN=$1 -pkeyopt ec_paramgen_curve:$2 $3; }
    new root P-521
    new intermediate P-256 '-CA root.crt -CAkey root.key'
    new server P-521 '-CA intermediate.crt -CAkey intermediate.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1'
    cat server.crt intermediate.crt >chain.crt";

/// Points the agent's kubeconfig at another server, and has the agent write the plugins' from it.
fn install_with_server(deployment: &Deployment, flags: &str) {
    let kubeconfig = deployment.agent_kubeconfig();
    sh(&format!(
        "kubectl --kubeconfig {kubeconfig:?} config set-cluster lab {flags}"
    ));
    deployment.on_node("install").exits(0, &[]);
}

fn the_plugin_and_the_agent_work(deployment: &Deployment, server: &str) {
    assert!(
        fs::read_to_string(PLUGIN_KUBECONFIG)
            .unwrap()
            .contains(server)
    );
    let pod = Pod::create();
    deployment
        .plugin("ipam-whereabouts-rs", &network("10.40.0.0/24"))
        .pod(&pod)
        .add()
        .ok();
    assert_eq!(deployment.cluster.holders().len(), 1);
    deployment.start_agent("").wait_until_ready();
}

#[test]
fn a_server_with_p521_keys_and_sha512_signatures_is_trusted_and_one_of_another_authority_is_not() {
    let (deployment, directory) = (Deployment::apply(), tempfile::tempdir().unwrap());
    let directory = directory.path().display();
    sh(&format!("cd {directory}; {CERTIFICATES}"));
    let flags = [
        format!("--tls-cert-file={directory}/chain.crt"),
        format!("--tls-private-key-file={directory}/server.key"),
    ];
    let mut server = SpareServer::start(&flags);
    server.wait_until_ready();
    let url = format!("https://127.0.0.1:{}", SpareServer::PORT);

    sh(&format!(
        "kubectl --kubeconfig {:?} config set-cluster lab --server {url}",
        deployment.agent_kubeconfig()
    ));
    deployment.on_node("install").exits(1, &["UnknownIssuer"]);
    install_with_server(
        &deployment,
        &format!("--certificate-authority {directory}/root.crt --embed-certs"),
    );
    the_plugin_and_the_agent_work(&deployment, &url);
}

#[test]
fn a_server_with_a_name_is_found_whatever_modules_the_nodes_name_service_lists() {
    for module in ["myhostname", "systemd"] {
        let file = format!("/usr/lib/x86_64-linux-gnu/libnss_{module}.so.2");
        assert!(
            Path::new(&file).exists(),
            "{file} is missing: run tests/lab/setup tests"
        );
    }
    let deployment = Deployment::apply();
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    sh("mount --make-rprivate /; cd /etc/cni
        printf 'passwd: systemd files\\nhosts: myhostname files dns\\n' >nsswitch.conf
        mount --bind nsswitch.conf /etc/nsswitch.conf");
    install_with_server(
        &deployment,
        "--server https://localhost:6443 --tls-server-name kubernetes",
    );
    the_plugin_and_the_agent_work(&deployment, "https://localhost:6443");

    // With neither KUBECONFIG nor HOME, the user's home directory is looked up. The module serves users of this number.
    fs::copy(lab::executable("railyard"), "/etc/cni/railyard").unwrap();
    let mut as_user = Command::new("/etc/cni/railyard");
    Run::from_command(as_user.args(["ip", "list"]).env_clear().uid(61234))
        .exits(1, &["no cluster to talk to"]);
}
