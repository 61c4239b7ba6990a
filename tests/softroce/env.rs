//! "Different GID indexes": real traffic on nothing but what `railyard env` publishes, and the counters that it moves.

use std::fs;
use std::thread;

use serde_json::{Value, json};
use support::host::Vf;
use support::operator::{Run, railyard};
use support::{Daemon, Findings, Invocation, Pod, lab, wait_until};

struct Guest {
    pod: Pod,
    call: Invocation,
    address: String,
}

impl Guest {
    /// With an address of each range, in their order. The last is the IPv4 one.
    fn attach(vf: &Vf, ranges: &[&str]) -> Self {
        let ranges: Vec<Value> = ranges.iter().map(|range| json!({"range": range})).collect();
        let config = json!({
            "cniVersion": "1.0.0", "name": "published", "deviceID": vf.address, "rdma": {"soft": true},
            "ipam": {"type": "ipam-whereabouts-rs", "datastore": "file", "ipRanges": ranges},
        });
        let pod = Pod::create();
        let call = Invocation::new("cni-sriov-rdma", &config).pod(&pod);
        let result = call.add().ok();
        let address = result["ips"][ranges.len() - 1]["address"]
            .as_str()
            .unwrap()
            .trim_end_matches("/24")
            .to_owned();
        Self { pod, call, address }
    }

    /// Runs a script that has `$device`, `$port` and `$index` from `railyard env`.
    fn with_published(&self, script: &str) -> Result<String, String> {
        self.pod.netns.try_sh(&format!(
            r#"eval "$({} env)"; device=${{UCX_NET_DEVICES%:*}} port=${{NCCL_IB_HCA#*:}} index=$NCCL_IB_GID_INDEX; {script}"#,
            lab::executable("railyard-env").display()
        ))
    }

    fn write_to(&self, server: &Self) -> Result<String, String> {
        let perftest =
            "exec timeout 120 ib_write_bw -d $device -i $port -x $index -s 1024 -n 20 -F";
        thread::scope(|scope| {
            let serving = scope.spawn(|| server.with_published(perftest));
            let is_listening = || {
                fs::read_to_string("/proc/thread-self/net/tcp")
                    .unwrap()
                    .contains(":4853 00000000:0000 0A")
            };
            wait_until("the server listens", || {
                serving.is_finished() || server.pod.netns.enter(is_listening)
            });
            let sent = self.with_published(&format!("{perftest} {}", server.address));
            serving.join().unwrap().and(sent)
        })
    }

    fn counter(&self, agent: &Daemon, name: &str) -> Option<u64> {
        let start = format!(
            r#"railyard_pod_rdma_total{{namespace="default",pod="{}",interface="net1","#,
            self.pod.name
        );
        let end = format!(r#",port="1",counter="{name}"}} "#);
        agent
            .get("/metrics")
            .1
            .lines()
            .find_map(|line| line.strip_prefix(&start)?.split_once(&end)?.1.parse().ok())
    }

    fn doctor(&self) -> Findings {
        Findings::from_command(&mut railyard(&format!("doctor default/{}", self.pod.name)))
    }
}

/// This VM has no control plane, and the counters need none.
fn start_agent() -> Daemon {
    let kubeconfig = json!({
        "current-context": "none",
        "contexts": [{"name": "none", "context": {"cluster": "none"}}],
        "clusters": [{"name": "none", "cluster": {"server": "http://127.0.0.1:9"}}],
    });
    fs::write("/run/closed.kubeconfig", kubeconfig.to_string()).unwrap();
    Daemon::start(railyard(
        "agent --node lab --port 0 --interval 500ms --kubeconfig /run/closed.kubeconfig",
    ))
}

#[test]
fn pods_with_different_gid_indexes_talk_by_the_published_values_and_are_counted() {
    let client = Guest::attach(&Vf::new(0, 0), &["10.40.6.0/24"]);
    let server = Guest::attach(
        &Vf::new(1, 0),
        &["fd40:6::/64", "fd40:7::/64", "10.40.6.0/24"],
    );
    let indexes = [&client, &server].map(|guest| {
        let script =
            "cd /sys/class/infiniband/$device/ports/$port; echo $index; cat gids/$index gid_attrs/types/$index";
        let shown = guest.with_published(script).unwrap();
        let [index, gid, version] = shown.lines().collect::<Vec<_>>()[..] else { panic!("{shown}") };
        assert_eq!(gid.parse::<std::net::Ipv6Addr>().unwrap().to_canonical().to_string(), guest.address);
        assert_eq!(version, "RoCE v2");
        index.to_owned()
    });
    assert_ne!(indexes[0], indexes[1]);
    client.doctor().has("ok net1 counters", &[]);
    client.write_to(&server).unwrap();
    let agent = start_agent();
    wait_until("the writes are counted", || {
        server
            .counter(&agent, "rcvd_pkts")
            .is_some_and(|count| count >= 20)
    });
    assert_eq!(client.counter(&agent, "lifespan"), None);

    // For a while, the server's acknowledgements go to a router that does not exist.
    let retries = client.counter(&agent, "completer_retry_err");
    server.pod.netns.sh("ip route add default via 10.41.0.1 dev net1 onlink table 9; ip rule add ipproto udp table 9");
    thread::scope(|scope| {
        let writing = scope.spawn(|| client.write_to(&server));
        wait_until("the client retries", || {
            client.counter(&agent, "completer_retry_err") > retries
        });
        server.pod.netns.sh("ip rule del table 9");
        writing.join().unwrap().unwrap();
    });
    let report = Run::from_command(&mut railyard(&format!(
        "doctor default/{}",
        client.pod.name
    )));
    assert!(
        !report
            .exits(0, &["completer_retry_err is", "cable"])
            .contains("ack_deferred")
    );

    client.call.del().ok();
    wait_until("the client's series are gone", || {
        !agent
            .get("/metrics")
            .1
            .contains(&format!("\"{}\"", client.pod.name))
    });
    assert!(server.counter(&agent, "rcvd_pkts").is_some());
    server.call.del().ok();
}
