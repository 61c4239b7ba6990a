//! Runtimes that start, repeat, kill, end and lose pods at random, in ranges too small for them all.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;
use std::thread;

use fastrand::Rng;
use serde_json::json;
use support::{Invocation, Pod, kill, wait_until};

use crate::proxy::Proxy;
use crate::rig::{EXHAUSTED, IPAM, Rig, addresses_in};

const NODES: [&str; 4] = ["node-a", "node-b", "node-c", "node-d"];
const RUNTIMES: usize = 16;

/// A pod uses its addresses from just after `Given` until just before `Ended`.
#[derive(Clone, Debug)]
pub enum Event {
    Given(String, Vec<IpAddr>),
    Ended(String),
}

pub struct Workload<'a> {
    rig: &'a Rig,
    proxy: &'a Proxy,
    history: Mutex<Vec<Event>>,
    runtimes: Vec<Runtime>,
}

/// Runs one pod at a time, always under the same name, as a StatefulSet does.
struct Runtime {
    node: &'static str,
    random: Rng,
    is_dual_stack: bool,
    pod: Pod,
    addresses: Option<Vec<IpAddr>>,
}

impl<'a> Workload<'a> {
    pub fn new(rig: &'a Rig, proxy: &'a Proxy, seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let runtime = |number: usize| Runtime {
            node: NODES[number % NODES.len()],
            random: random.fork(),
            is_dual_stack: number.is_multiple_of(3),
            pod: Pod::named(&format!("worker-{number}")),
            addresses: None,
        };
        Self { rig, proxy, history: Mutex::default(), runtimes: (0..RUNTIMES).map(runtime).collect() }
    }

    /// Runs at least this many calls of the plugin, and `meanwhile` beside them.
    pub fn run(&mut self, operations: u64, meanwhile: impl FnOnce()) {
        let (rig, proxy, history) = (self.rig, self.proxy, &self.history);
        thread::scope(|scope| {
            for runtime in &mut self.runtimes {
                scope.spawn(move || {
                    for _ in 0..operations.div_ceil(RUNTIMES as u64) {
                        runtime.operate(rig, history);
                        proxy.deliver(|| runtime.random.u8(..16) == 0);
                    }
                });
            }
            meanwhile();
        });
    }

    pub fn history(&self) -> Vec<Event> {
        self.history.lock().unwrap().clone()
    }

    /// Ends the sandboxes that use no address and sweeps until only the others have Leases. Returns what those use.
    pub fn sweep_what_is_not_in_use(&self) -> BTreeSet<(String, IpAddr)> {
        let (running, idle): (Vec<_>, Vec<_>) = self.runtimes.iter().partition(|runtime| runtime.addresses.is_some());
        idle.iter().for_each(|runtime| runtime.pod.netns.destroy());
        let is_running = |container: &str| running.iter().any(|runtime| runtime.pod.container_id == container);
        self.sweep_until(|| {
            self.rig.leases().iter().all(|lease| is_running(lease.tenant().unwrap().owner.container_id.as_str()))
        });
        let uses = running.iter().flat_map(|runtime| {
            let holder = format!("default/{}/net1 on node {}", runtime.pod.name, runtime.node);
            runtime.addresses.iter().flatten().map(move |address| (holder.clone(), *address))
        });
        uses.collect()
    }

    pub fn crash_and_sweep(&self) {
        self.runtimes.iter().for_each(|runtime| runtime.pod.netns.destroy());
        self.sweep_until(|| self.rig.leases().is_empty() && self.rig.node_files().is_empty());
    }

    /// A namespace dies a moment after it is unmounted, so one sweep may come too early.
    fn sweep_until(&self, is_done: impl Fn() -> bool) {
        wait_until("the sweeps have freed what dead sandboxes held", || {
            NODES.iter().for_each(|node| _ = self.rig.sweep(node).unwrap());
            is_done()
        });
    }
}

impl Runtime {
    fn call(&self, rig: &Rig) -> Invocation {
        let ranges = [json!({"range": "10.40.0.1-10.40.0.10/24"}), json!({"range": "fd40::1-fd40::3/64"})];
        let keys = json!({"ipRanges": ranges[..=usize::from(self.is_dual_stack)], "timeout": 1.5});
        rig.invocation(IPAM, self.node, &keys).pod(&self.pod)
    }

    /// One call of the plugin, and what else may befall a pod around it.
    fn operate(&mut self, rig: &Rig, history: &Mutex<Vec<Event>>) {
        let is_add = self.random.u8(..10) < if self.addresses.is_some() { 2 } else { 8 };
        if !is_add {
            history.lock().unwrap().push(Event::Ended(self.pod.container_id.clone()));
            self.addresses = None;
        }
        let call = self.call(rig);
        match (is_add, self.random.u8(..10)) {
            (true, 0) => _ = kill::before_step(&call, "ADD", self.random.usize(..12)),
            (true, _) => self.add(&call, history),
            (false, 0) => _ = kill::before_step(&call, "DEL", self.random.usize(..8)),
            // The sandbox goes with no DEL, and the runtime asks after the plugin's health instead.
            (false, 1) => {
                self.replace_pod();
                _ = call.run("STATUS");
            }
            (false, mishap) => {
                if mishap == 2 {
                    self.lose_record(rig);
                }
                let reply = call.del();
                assert!(reply.succeeded || reply.body["code"] == 11, "{reply:?}");
            }
        }
        if !is_add && self.random.u8(..4) != 0 {
            self.replace_pod();
        }
        if self.random.u8(..25) == 0 {
            _ = rig.sweep(self.node);
        }
    }

    fn add(&mut self, call: &Invocation, history: &Mutex<Vec<Event>>) {
        let reply = call.add();
        if !reply.succeeded {
            return assert!(reply.body["code"] == 11 || reply.body["code"] == EXHAUSTED, "{reply:?}");
        }
        let addresses = addresses_in(&reply.body);
        history.lock().unwrap().push(Event::Given(self.pod.container_id.clone(), addresses.clone()));
        self.addresses = Some(addresses);
    }

    fn replace_pod(&mut self) {
        self.pod = Pod::named(&self.pod.name);
    }

    fn lose_record(&self, rig: &Rig) {
        let key = sandbox::digest(&[&self.pod.container_id, "net1", "rail"]);
        _ = std::fs::remove_file(rig.data_dir(self.node).join(format!("ipam/attached/{key:032x}.json")));
    }
}
