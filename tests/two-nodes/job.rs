//! The manual's MPI all-reduce, as a Job with one pod on each node. The pods' spec sets no variable for RDMA.

use serde_json::{Value, json};
use support::{manual, sh, sh_json};

use crate::site::Site;

const MEBIBYTE: u64 = 1 << 20;
/// Each rank sends at least this much.
const PAYLOAD: u64 = 4 * MEBIBYTE;
/// What ssh and the probes may add.
const NOISE: u64 = MEBIBYTE / 2;

pub struct Job {
    pods: Vec<String>,
    /// The rack of each rank.
    racks: Vec<usize>,
}

impl Job {
    pub fn start() -> Self {
        // A Soft-RoCE device's file is new, so the kubelet cannot grant it, and the container needs the privilege.
        let container = json!({
            "name": "worker", "image": "lab/mpi:1", "command": ["/job/sshd", "-D", "-e", "-f", "/job/sshd_config"],
            "resources": {"limits": {"railyard.cni/rail0": "1", "railyard.cni/rail1": "1"}},
            "securityContext": {"privileged": true}, "volumeMounts": [{"name": "usr", "mountPath": "/usr"}],
        });
        let apart = json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"job-name": "worker"}}}]);
        let pod = json!({
            "metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "rail0, rail1"}},
            "spec": {
                "restartPolicy": "Never", "containers": [container], "volumes": [{"name": "usr", "hostPath": {"path": "/usr"}}],
                "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
            },
        });
        let spec = json!({"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0, "template": pod});
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "worker"}, "spec": spec});
        sh(&format!(
            "echo '{job}' | kubectl apply -f -; kubectl wait job/worker --for jsonpath={{.status.ready}}=2 --timeout 6m"
        ));
        let pods = Self::objects();
        let text =
            |pod: &Value, pointer: &str| pod.pointer(pointer).unwrap().as_str().unwrap().to_owned();
        assert_ne!(
            text(&pods[0], "/spec/nodeName"),
            text(&pods[1], "/spec/nodeName")
        );
        let job = Self {
            racks: Vec::from_iter(
                pods.iter()
                    .map(|pod| usize::from(text(pod, "/spec/nodeName") == "gpu-2")),
            ),
            pods: pods.iter().map(|pod| text(pod, "/metadata/name")).collect(),
        };
        // The lab has no DNS.
        job.exec(
            0,
            &format!(
                "echo {} worker-1 >>/etc/hosts",
                text(&pods[1], "/status/podIP")
            ),
        );
        job
    }

    fn objects() -> Vec<Value> {
        sh_json("kubectl get pods -l job-name=worker -o json")["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// What would change if a pod were restarted or replaced.
    pub fn containers(&self) -> Vec<Value> {
        Vec::from_iter(
            Self::objects()
                .into_iter()
                .map(|mut pod| pod["status"]["containerStatuses"].take()),
        )
    }

    /// What the script prints on both streams, without kubectl's own warnings.
    pub fn exec(&self, rank: usize, script: &str) -> String {
        sh(&format!(
            "timeout 400 kubectl exec {} -- sh -ec 'exec 2>&1; {script}'",
            self.pods[rank]
        ))
    }

    /// `rails` are the arguments of `railyard env`.
    pub fn all_reduce(&self, rails: &str) {
        let mpirun = manual::commands("docs/operate.md", "### MPI")
            .remove(0)
            .replace("env --", &format!("env {rails} --"));
        let printed = self.exec(
            0,
            &format!("cd; OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 {mpirun}"),
        );
        assert_eq!(printed.matches("of 2 has the sums").count(), 2, "{printed}");
    }

    /// The bytes that a pod has sent: by the RDMA devices of `net1` and `net2`, and by `eth0`.
    fn sent(&self, rank: usize) -> [u64; 3] {
        let script = r#"for link in net1 net2; do
            cat $(dirname $(grep -lx $link /sys/class/infiniband/*/parent))/ports/1/hw_counters/sent_bytes; done
            cat /sys/class/net/eth0/statistics/tx_bytes"#;
        Vec::from_iter(
            self.exec(rank, script)
                .lines()
                .map(|line| line.parse().expect(line)),
        )
        .try_into()
        .unwrap()
    }
}

/// Counts for each rank: its two RDMA devices, its `eth0`, and the spine's links from its rack's two leaves.
fn counters(site: &Site, job: &Job) -> Vec<u64> {
    let from_leaf = |rack, rail| {
        let file = format!(
            "cat /sys/class/net/{}/statistics/rx_bytes",
            site.switches.leaf(rack, rail).name
        );
        site.switches.spine.sh(&file).parse().unwrap()
    };
    (0..2)
        .flat_map(|rank| {
            job.sent(rank)
                .into_iter()
                .chain([0, 1].map(|rail| from_leaf(job.racks[rank], rail)))
        })
        .collect()
}

pub fn all_reduce_takes_the_rails_that_it_is_given(site: &Site, job: &Job) {
    for (rails, only) in [("", None), ("net1", Some(0)), ("net2", Some(1))] {
        let before = counters(site, job);
        job.all_reduce(rails);
        let grown = Vec::from_iter(
            counters(site, job)
                .into_iter()
                .zip(before)
                .map(|(now, then)| now - then),
        );
        for &[first, second, by_eth0, ref at_spine @ ..] in grown.as_chunks::<5>().0 {
            let by_rdma = [first, second];
            eprintln!(
                "`railyard env {rails}`: {by_rdma:?} bytes by RDMA, {by_eth0} by eth0, {at_spine:?} at the spine"
            );
            assert!(first + second >= PAYLOAD && by_eth0 < NOISE);
            for rail in 0..2 {
                assert!(
                    at_spine[rail] + NOISE > by_rdma[rail]
                        && at_spine[rail] < by_rdma[rail] * 5 / 4 + NOISE
                );
                assert!(only.is_none_or(|only| only == rail) || by_rdma[rail] == 0);
            }
        }
    }
}
