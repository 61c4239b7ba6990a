//! The Helm chart, the manifest made from it, and the rights that they give.

use std::fs;

use support::operator::{Deployment, PLUGIN_KUBECONFIG};
use support::{Cluster, Pod, lab, sh, try_sh};

use crate::network;

fn chart() -> String {
    lab::repository("deploy/chart").display().to_string()
}

fn objects(text: &str) -> Vec<serde_json::Value> {
    serde_saphyr::from_multiple(text).unwrap()
}

#[test]
fn the_manifest_is_what_the_chart_makes() {
    let manifest = fs::read_to_string(lab::repository("deploy/railyard.yaml")).unwrap();
    let made = sh(&format!("helm template railyard {} --namespace railyard", chart()));
    assert_eq!(objects(&manifest), objects(&made), "run `deploy/build manifest`");
}

#[test]
fn the_chart_refuses_kube_system() {
    let refusal = try_sh(&format!("helm template railyard {} --namespace kube-system", chart())).unwrap_err();
    assert!(refusal.contains("outside kube-system"), "{refusal}");
}

#[test]
fn helm_installs_it_and_uninstalling_keeps_the_leases() {
    let (cluster, pod) = (Cluster::create(), Pod::create());
    let namespace = &cluster.namespace;
    sh("kubectl delete --ignore-not-found clusterrole,clusterrolebinding railyard-agent railyard-plugins");
    sh(&format!(
        "helm install railyard {} -n {namespace} --create-namespace --set upstreamNames={{sriov\\,sbr}} \
         --set apiServer.host=fd00::1 --set image.tag=2",
        chart()
    ));
    let agents = sh(&format!("kubectl get daemonset railyard -n {namespace} -o yaml"));
    for part in ["--upstream-names=sriov,sbr", "fd00::1", "image: railyard:2"] {
        assert!(agents.contains(part), "{part} is not in {agents}");
    }
    cluster.install_kubeconfig(PLUGIN_KUBECONFIG);
    support::Invocation::new("ipam-whereabouts-rs", &network("10.1.0.0/24")).pod(&pod).add().ok();
    sh(&format!("helm uninstall railyard -n {namespace}"));
    assert_eq!(cluster.holders(), [format!("default/{}/net1", pod.name)]);
}

#[test]
fn neither_account_can_do_more_than_its_job() {
    let deployment = Deployment::installed();
    let (own, agent) = (&deployment.cluster.namespace, deployment.agent_kubeconfig().display().to_string());
    let may =
        |kubeconfig: &str, what: &str| try_sh(&format!("kubectl --kubeconfig {kubeconfig} auth can-i {what}")).is_ok();
    assert!(may(PLUGIN_KUBECONFIG, &format!("create leases -n {own}")));
    assert!(!may(PLUGIN_KUBECONFIG, &format!("create serviceaccounts/railyard-plugins --subresource token -n {own}")));
    assert!(!may(PLUGIN_KUBECONFIG, "get pods -n default"));
    for kubeconfig in [PLUGIN_KUBECONFIG, &agent] {
        let other_token = format!("create serviceaccounts/railyard-agent --subresource token -n {own}");
        for what in ["delete leases -n kube-system", &format!("get secrets -n {own}"), "delete nodes", &other_token] {
            assert!(!may(kubeconfig, what), "{kubeconfig} may {what}");
        }
    }
}
