//! The Helm chart, the manifest made from it, and the rights that they give.

use std::fs;

use serde_json::{Value, json};
use support::operator::{Deployment, PLUGIN_KUBECONFIG};
use support::{Cluster, Confinement, Pod, SpareServer, lab, sh, try_sh, wait_until};

use crate::network;

fn chart() -> String {
    lab::repository("deploy/chart").display().to_string()
}

fn objects(text: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(text).unwrap()
}

pub fn made_with(options: &str) -> Vec<Value> {
    objects(&sh(&format!(
        "helm template railyard {} --namespace railyard {options}",
        chart()
    )))
}

pub fn agents_pod(objects: &[Value]) -> &Value {
    &objects
        .iter()
        .find(|object| object["kind"] == "DaemonSet")
        .unwrap()["spec"]["template"]["spec"]
}

#[test]
fn each_distribution_gets_its_own_directory_of_plugins_and_openshift_the_right_to_be_privileged() {
    for (options, directory) in [
        ("", "/opt/cni/bin"),
        (
            "--kube-version v1.33.4+k3s1",
            "/var/lib/rancher/k3s/data/cni",
        ),
        ("--kube-version v1.33.4+rke2r1", "/opt/cni/bin"),
        ("--kube-version v1.33.4-gke.1172000", "/home/kubernetes/bin"),
        (
            "--api-versions security.openshift.io/v1",
            "/var/lib/cni/bin",
        ),
        ("--kube-version v1.33.4+k3s1 --set binDir=/x", "/x"),
    ] {
        let objects = made_with(options);
        let pod = agents_pod(&objects);
        assert_eq!(pod["volumes"][0]["hostPath"]["path"], directory);
        for container in [&pod["initContainers"][0], &pod["containers"][0]] {
            assert_eq!(
                container["volumeMounts"][0],
                json!({"name": "bin", "mountPath": directory})
            );
            assert!(
                container["env"]
                    .as_array()
                    .unwrap()
                    .contains(&json!({"name": "RAILYARD_BIN_DIR", "value": directory}))
            );
        }
        let granting = objects
            .iter()
            .filter(|object| object.to_string().contains("securitycontextconstraints"));
        let names: Vec<&Value> = granting.map(|role| &role["metadata"]["name"]).collect();
        assert_eq!(
            names,
            Vec::from_iter(options.contains("openshift").then_some("railyard-agent"))
        );
    }
}

#[test]
fn agents_run_only_on_the_architectures_that_the_image_has() {
    for (options, expected) in [
        ("", json!(["amd64", "arm64"])),
        ("--set image.architectures={arm64}", json!(["arm64"])),
    ] {
        let objects = made_with(options);
        let terms = &agents_pod(&objects)["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let wanted = json!([{"key": "kubernetes.io/arch", "operator": "In", "values": expected}]);
        assert_eq!(terms["nodeSelectorTerms"][0]["matchExpressions"], wanted);
    }
}

#[test]
fn a_cluster_that_limits_the_critical_priority_class_admits_the_agents_pod() {
    let (deployment, directory) = (Deployment::apply(), tempfile::tempdir().unwrap());
    let write = |name: &str, content: Value| {
        fs::write(directory.path().join(name), content.to_string()).unwrap();
        directory.path().join(name).display().to_string()
    };
    let scope =
        json!({"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]});
    let limits = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{"resource": "pods", "matchScopes": [scope]}],
    });
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": limits}],
    });
    let mut server = SpareServer::start(&[format!(
        "--admission-control-config-file={}",
        write("admission", admission)
    )]);
    server.wait_until_ready();
    let spec = agents_pod(&made_with("")).clone();
    let pod = write(
        "pod",
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "agent"}, "spec": spec}),
    );
    let namespace = &deployment.cluster.namespace;
    let kubectl = |arguments: &str| {
        try_sh(&format!(
            "kubectl -s https://127.0.0.1:{} -n {namespace} {arguments}",
            SpareServer::PORT
        ))
    };
    // As the controller manager would.
    let status = json!({"status": {"hard": {"pods": "1G"}, "used": {"pods": "0"}}});
    kubectl(&format!(
        "patch quota railyard-priority --subresource status -p '{status}'"
    ))
    .unwrap();
    let create = || kubectl(&format!("create --dry-run=server -f {pod}"));
    wait_until("the pod is admitted", || create().is_ok());
    kubectl("delete quota railyard-priority").unwrap();
    wait_until("it is refused without the quota", || {
        create().is_err_and(|why| why.contains("insufficient quota"))
    });
}

#[test]
fn the_manifest_is_what_the_chart_makes() {
    let manifest = fs::read_to_string(lab::repository("deploy/railyard.yaml")).unwrap();
    let made = sh(&format!(
        "helm template railyard {} --namespace railyard",
        chart()
    ));
    assert_eq!(
        objects(&manifest),
        objects(&made),
        "run `deploy/build manifest`"
    );
}

#[test]
fn the_chart_refuses_kube_system() {
    let refusal = try_sh(&format!(
        "helm template railyard {} --namespace kube-system",
        chart()
    ))
    .unwrap_err();
    assert!(refusal.contains("outside kube-system"), "{refusal}");
}

#[test]
fn helm_installs_it_and_uninstalling_keeps_the_leases() {
    let (cluster, pod) = (Cluster::create(), Pod::create());
    let namespace = &cluster.namespace;
    let _confinement = Confinement::left_to_helm();
    sh(&format!(
        "helm install railyard {} -n {namespace} --create-namespace --set upstreamNames={{sriov\\,sbr}} \
         --set apiServer.host=fd00::1 --set image.tag=2",
        chart()
    ));
    let agents = sh(&format!(
        "kubectl get daemonset railyard -n {namespace} -o yaml"
    ));
    for part in ["--upstream-names=sriov,sbr", "fd00::1", "image: railyard:2"] {
        assert!(agents.contains(part), "{part} is not in {agents}");
    }
    cluster.install_kubeconfig(PLUGIN_KUBECONFIG);
    support::Invocation::new("ipam-whereabouts-rs", &network("10.1.0.0/24"))
        .pod(&pod)
        .add()
        .ok();
    sh(&format!("helm uninstall railyard -n {namespace}"));
    assert_eq!(cluster.holders(), [format!("default/{}/net1", pod.name)]);
}

#[test]
fn no_account_can_do_more_than_its_job() {
    let deployment = Deployment::installed();
    let (own, agent) = (
        &deployment.cluster.namespace,
        deployment.agent_kubeconfig().display().to_string(),
    );
    let may = |kubeconfig: &str, what: &str| {
        try_sh(&format!(
            "kubectl --kubeconfig {kubeconfig} auth can-i {what}"
        ))
        .is_ok()
    };
    assert!(may(PLUGIN_KUBECONFIG, &format!("create leases -n {own}")));
    assert!(!may(
        PLUGIN_KUBECONFIG,
        &format!("create serviceaccounts/railyard-plugins --subresource token -n {own}")
    ));
    assert!(!may(PLUGIN_KUBECONFIG, "get pods -n default"));
    assert!(!may(&agent, &format!("watch leases -n {own}")));
    let create = format!(
        "kubectl --kubeconfig {agent} -n {own} create configmap railyard-networks --dry-run=server"
    );
    wait_until(
        "the agent may create no other ConfigMap than its report",
        || try_sh(&create).is_err_and(|refusal| refusal.contains("railyard-ports")),
    );
    let controller = deployment.controller_kubeconfig().display().to_string();
    assert!(!may(&controller, &format!("create leases -n {own}")));
    for kubeconfig in [PLUGIN_KUBECONFIG, &agent, &controller] {
        let other_token =
            format!("create serviceaccounts/railyard-agent --subresource token -n {own}");
        for what in [
            "delete leases -n kube-system",
            &format!("get secrets -n {own}"),
            "delete nodes",
            &other_token,
        ] {
            assert!(!may(kubeconfig, what), "{kubeconfig} may {what}");
        }
    }
}

#[test]
fn nodes_are_confined_wherever_the_cluster_can_do_it() {
    for (options, is_confined) in [
        ("--kube-version v1.31.0", true),
        ("--kube-version v1.31.2-gke.1172000", true),
        ("--kube-version v1.30.9", false),
        ("--set confineNodes=false", false),
    ] {
        let objects = made_with(options);
        let agents = objects
            .iter()
            .find(|object| object["kind"] == "DaemonSet")
            .unwrap();
        let annotations = &agents["spec"]["template"]["metadata"]["annotations"];
        assert_eq!(
            annotations["railyard.cni/confined"],
            is_confined.to_string()
        );
        let has_policy = objects
            .iter()
            .any(|object| object["metadata"]["name"] == "railyard-leases");
        assert_eq!(has_policy, is_confined, "{options}");
    }
}

#[test]
fn the_plugins_requests_wait_in_their_own_priority_level() {
    let (deployment, pod) = (Deployment::installed(), Pod::create());
    let ipam = deployment
        .plugin("ipam-whereabouts-rs", &network("10.1.0.0/24"))
        .pod(&pod);
    let series =
        r#"^apiserver_flowcontrol_dispatched_requests_total{.*priority_level="railyard-plugins""#;
    let dispatched = || {
        sh(&format!(
            "kubectl get --raw /metrics | grep '{series}' || true"
        ))
    };
    let before = dispatched();
    wait_until("the level has dispatched a request", || {
        ipam.add().ok();
        ipam.del().ok();
        dispatched() != before
    });
}

#[test]
fn the_chart_refuses_an_agents_option_that_is_the_controllers() {
    let refusal = try_sh(&format!(
        "helm template railyard {} -n railyard --set agentArguments={{--grace=1m}}",
        chart()
    ))
    .unwrap_err();
    assert!(refusal.contains("controller.arguments"), "{refusal}");
}
