//! The calls of each IPAM, as a runtime makes them.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use support::measure::timed;
use support::{Invocation, lab, unique};
use tempfile::TempDir;

use crate::Bench;
use crate::server::NODE;

pub const OURS: &str = "Railyard";
pub const FLOOR: &str = "floor";
pub const WHEREABOUTS: &str = "whereabouts";
pub const AT_ONCE: usize = 32;

/// The plugins' side of a cluster: a kubeconfig, and its nodes' directories.
pub struct Site<'a> {
    bench: &'a Bench,
    kubeconfig: PathBuf,
    directory: TempDir,
}

impl<'a> Site<'a> {
    pub fn new(bench: &'a Bench, kubeconfig: &Path) -> Self {
        let directory = tempfile::tempdir().unwrap();
        // whereabouts does not start without one.
        fs::write(directory.path().join("flat.conf"), "{}").unwrap();
        Self {
            bench,
            kubeconfig: kubeconfig.to_owned(),
            directory,
        }
    }

    /// An `ipam` section that ours and whereabouts both take.
    pub fn ipam(&self, r#type: &str, node: &str, range: &str) -> Value {
        json!({
            "type": r#type, "range": range, "log_level": "error", "dataDir": self.directory.path().join(node),
            "configuration_path": self.directory.path().join("flat.conf"), "kubernetes": {"kubeconfig": self.kubeconfig},
        })
    }

    /// One contender's call for a new pod.
    pub fn call(&self, contender: &str, range: &str) -> Invocation {
        self.call_on(NODE, contender, range)
    }

    pub fn call_on(&self, node: &str, contender: &str, range: &str) -> Invocation {
        let program = match contender {
            OURS => lab::executable("ipam-whereabouts-rs"),
            FLOOR => lab::executable("lease-floor"),
            _ => self.bench.upstream.join(contender),
        };
        self.bench
            .call(&program, &self.ipam(contender, node, range))
            .env("NODENAME", node)
            .env("KUBECONFIG", &self.kubeconfig)
    }

    /// Fills the caches of the machine and of the server, which must be in reach.
    pub fn warm_up(&self, contenders: &[&str]) {
        for contender in contenders.iter().cycle().take(20 * contenders.len()) {
            let call = self.call(contender, "10.1.0.0/16");
            call.add().ok();
            call.del().ok();
        }
    }
}

impl Bench {
    /// A call of any IPAM for a new pod.
    pub fn call(&self, program: &Path, ipam: &Value) -> Invocation {
        let (name, config) = (
            unique("worker-"),
            json!({"cniVersion": "0.3.1", "name": "rail", "ipam": ipam}),
        );
        let arguments = self
            .sandbox
            .arguments()
            .replace(&format!("={};", self.sandbox.name), &format!("={name};"));
        let container_id = format!("{:032x}", sandbox::digest(&[&name])).repeat(2);
        let call = Invocation::for_program(program.to_owned(), &config).pod(&self.sandbox);
        call.env("CNI_ARGS", arguments)
            .env("CNI_CONTAINERID", container_id)
    }
}

/// The milliseconds of a verb that must succeed.
pub fn time_of(call: &Invocation, verb: &str) -> f64 {
    let (time, reply) = timed(|| call.run(verb));
    reply.ok();
    time
}

/// Everyone once in each round: first as given, then in random order, so that none always follows the same other.
pub fn turns<T: Copy>(rounds: usize, contenders: &[T]) -> Vec<T> {
    let mut all = contenders.repeat(rounds);
    all.chunks_mut(contenders.len())
        .skip(1)
        .for_each(fastrand::shuffle);
    all
}
