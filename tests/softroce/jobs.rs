//! UCX, Open MPI and the connection manager between two pods of the example network, set up by `railyard env` alone.

use std::sync::Once;
use std::{fs, thread};

use serde_json::{Value, json};
use support::host::Vf;
use support::rig::{SharedRdma, address_in};
use support::{Cnitool, Pod, lab, manual, sh, wait_until};

const DIRECTORY: &str = "/run/jobs";
const MEBIBYTE: u64 = 1 << 20;
/// Starts a command in the pod of that name as sshd would: with none of the caller's variables.
const SSH: &str = r#"#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec env -i HOME=/root PATH=/run/jobs:/usr/sbin:/usr/bin ip netns exec "$(</run/jobs/"$1".netns)" \
  unshare --uts --ipc --pid --fork --mount-proc \
  sh -c "hostname $1; mount --mkdir -t tmpfs none /dev/shm; cd /run/jobs; ${*:2}"
"#;

/// The PFs as the routers of two racks, which both serve `rail0`, and the node as that of the pods' own network.
struct Racks;

impl Racks {
    fn build() -> Self {
        static PROGRAMS: Once = Once::new();
        PROGRAMS.call_once(|| {
            let (railyard, source) = (lab::executable("railyard"), lab::repository("tests/softroce/allreduce.c"));
            fs::create_dir(DIRECTORY).unwrap();
            fs::write(format!("{DIRECTORY}/ssh"), SSH).unwrap();
            sh(&format!(
                "cd {DIRECTORY}; chmod +x ssh; ln -s {railyard:?} .; mpicc.openmpi -o allreduce {source:?}
                 printf '10.244.0.2 worker-0\\n10.244.1.2 worker-1\\n' | cat /etc/hosts - >hosts; mount --bind hosts /etc/hosts"
            ));
        });
        sh(
            "ip address add 192.168.8.30/24 dev rail0; ip address add 192.168.10.30/24 dev rail1
            sysctl -q net.ipv4.ip_forward=1 net.ipv4.conf.all.arp_ignore=1",
        );
        Self
    }
}

impl Drop for Racks {
    fn drop(&mut self) {
        sh(
            "ip -4 address flush dev rail0; ip -4 address flush dev rail1
            sysctl -q net.ipv4.ip_forward=0 net.ipv4.conf.all.arp_ignore=0",
        );
    }
}

struct Worker {
    name: String,
    pod: Pod,
    network: Cnitool,
    address: String,
}

impl Worker {
    fn start(number: u8, vf: &Vf) -> Self {
        let (name, pod) = (format!("worker-{number}"), Pod::create());
        let (netns, subnet) = (pod.netns.name(), format!("10.244.{number}"));
        sh(&format!(
            "echo {netns} >{DIRECTORY}/{name}.netns; ip link add {name} up type veth peer name eth0 netns {netns}
             ip address add {subnet}.1/24 dev {name}"
        ));
        pod.netns.sh(&format!(
            "ip link set eth0 up; ip address add {subnet}.2/24 dev eth0; ip route add default via {subnet}.1"
        ));
        let mut example = lab::json_file("conf-examples/one-machine.conflist");
        example["plugins"][0]["rdma"] = json!({"soft": true});
        let runbook = fs::read_to_string(lab::repository("docs/operate.md")).unwrap();
        let new_tor = runbook
            .lines()
            .find(|line| line.contains(r#""tor-c""#))
            .unwrap()
            .trim_end_matches(',');
        example["plugins"][0]["ipam"]["tors"]
            .as_array_mut()
            .unwrap()
            .push(serde_json::from_str(new_tor).unwrap());
        let network = Cnitool::with_device(&example, "net1", &vf.address);
        let result: Value = network.run("add", &pod).unwrap();
        Self {
            name,
            address: address_in(&result),
            pod,
            network,
        }
    }

    fn run(&self, command: &str) -> String {
        sh(&format!(
            "exec timeout 200 {DIRECTORY}/ssh {} '{command} 2>&1'",
            self.name
        ))
    }

    /// The packets that its RDMA device has sent and received, and the bytes that `eth0` has.
    fn counters(&self) -> [u64; 2] {
        let sum = |files: &str| {
            self.pod
                .netns
                .sh(&format!("cat {files}"))
                .lines()
                .flat_map(str::parse::<u64>)
                .sum()
        };
        let report = self
            .pod
            .netns
            .json(&format!("{DIRECTORY}/railyard env -o json"));
        let device = report["rails"][0]["device"].as_str().unwrap();
        let statistics = self
            .pod
            .netns
            .json(&format!("rdma -j statistic show link {device}/1"));
        let packets = ["sent_pkts", "rcvd_pkts"].map(|name| statistics[0][name].as_u64().unwrap());
        [
            packets[0] + packets[1],
            sum("/sys/class/net/eth0/statistics/?x_bytes"),
        ]
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.network.run("del", &self.pod).unwrap();
        sh(&format!("ip link delete {}", self.name));
    }
}

/// Runs a job that moves at least 4 MiB, in packets of at most 1 KiB.
#[track_caller]
fn goes_by_rdma(workers: &[Worker; 2], job: impl FnOnce() -> String) -> String {
    let before = workers.each_ref().map(Worker::counters);
    let printed = job();
    for (worker, [packets, bytes]) in workers.iter().zip(before) {
        let [packets, bytes] = [worker.counters()[0] - packets, worker.counters()[1] - bytes];
        assert!(
            packets >= 4 * MEBIBYTE / 1024 && bytes < MEBIBYTE / 8,
            "{packets} RDMA packets, {bytes} bytes by eth0:\n{printed}"
        );
    }
    printed
}

/// The two meet at the server's port 4853, which perftest has by default.
fn between([client, server]: &[Worker; 2], command: &str, at: &str) -> String {
    thread::scope(|scope| {
        let serving = scope.spawn(|| server.run(&format!("railyard env -- {command}")));
        let listens = "grep -q ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6 || rdma resource show cm_id | grep -q LISTEN";
        wait_until("the server listens", || {
            serving.is_finished() || server.pod.netns.try_sh(listens).is_ok()
        });
        client.run(&format!("railyard env -- {command} {at}"))
    })
}

fn ucx_and_mpi_go_by_rdma(workers: &[Worker; 2]) {
    let perftest = "ucx_perftest -p 18515 -t tag_bw -s 65536 -n 64 -w 1";
    assert!(goes_by_rdma(workers, || between(workers, perftest, "worker-1")).contains("Final:"));
    let mpirun = manual::commands("docs/operate.md", "### MPI").remove(0);
    let as_root = format!("OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 {mpirun}");
    assert_eq!(
        goes_by_rdma(workers, || workers[0].run(&as_root))
            .matches("of 2 has the sums")
            .count(),
        2
    );
}

#[test]
fn in_one_rack_ucx_and_mpi_go_by_rdma() {
    let _racks = Racks::build();
    ucx_and_mpi_go_by_rdma(&[
        Worker::start(0, &Vf::new(0, 0)),
        Worker::start(1, &Vf::new(0, 1)),
    ]);
}

#[test]
fn across_two_racks_they_do_too_and_so_does_the_connection_manager() {
    let (_mode, _racks) = (SharedRdma::enter(), Racks::build());
    let workers = [
        Worker::start(0, &Vf::new(0, 0)),
        Worker::start(1, &Vf::new(1, 0)),
    ];
    assert!(
        workers[0].address.starts_with("192.168.8.")
            && workers[1].address.starts_with("192.168.10.")
    );
    ucx_and_mpi_go_by_rdma(&workers);
    let perftest = r#"sh -c "ib_write_bw -R -F -s 65536 -n 64 -d \${UCX_NET_DEVICES%:*} \$1" -"#;
    goes_by_rdma(&workers, || {
        between(&workers, perftest, &workers[1].address)
    });
}
