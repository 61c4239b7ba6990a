//! `railyard env`.

pub mod rails;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process;

use anyhow::{Error, Result, anyhow, ensure};
use serde::Serialize;
use vf::Node;

use crate::Verdict;
use crate::cli::Global;
use crate::doctor::report::listed;
use crate::output::Output;
use rails::{Rail, addresses_of};

const GID_INDEX: &str = "NCCL_IB_GID_INDEX";

/// Inside a pod: run a job with the variables that point NCCL and UCX at its rails, or print them
///
/// It needs no privilege and no cluster. Without rails it fails, and runs nothing. Where one GID index does not serve
/// every rail, it says so and unsets NCCL_IB_GID_INDEX; it then still runs the job, or exits with 3 after printing.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard env -- torchrun train.py
  railyard env --family ipv6 net1 net3 -- ./job
  railyard env             the variables, as shell assignments
  railyard env -o json     each rail's device, port, address and GID index")]
pub struct Command {
    /// The interfaces to use, in this order [default: all that have an RDMA device, by name]
    #[arg(value_name = "INTERFACE")]
    interfaces: Vec<String>,
    /// Whose GID to use where an interface has both [default: ipv4, else ipv6]
    #[arg(long, ignore_case = true)]
    family: Option<Family>,
    /// The job, which takes this process's place
    #[arg(last = true, value_name = "COMMAND")]
    job: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Family {
    Ipv4,
    Ipv6,
}

/// What a job needs to know of one rail.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Published {
    interface: String,
    device: String,
    port: u32,
    address: Option<IpAddr>,
    /// On InfiniBand, 0. None if RoCE has no GID to use.
    gid_index: Option<u32>,
}

#[derive(Debug, Serialize)]
struct Report {
    /// None for a variable that must not be set.
    variables: BTreeMap<&'static str, Option<String>>,
    rails: Vec<Published>,
    problems: Vec<String>,
}

impl Command {
    pub fn run(self, global: &Global) -> Result<Verdict> {
        let report = self.report();
        if let Some((program, arguments)) = self.job.split_first() {
            return Err(report?.exec(program, arguments));
        }
        if report.is_err() && global.output == Output::Table {
            // `eval "$(railyard env)"` loses the exit status, and succeeds on no text.
            global.output.print(&(), |()| "false".to_owned())?;
        }
        let report = report?;
        global.output.print(&report, Report::as_shell)?;
        Ok(if report.problems.is_empty() { Verdict::Fine } else { Verdict::Faults })
    }

    fn report(&self) -> Result<Report> {
        let node = Node::open()?;
        let rails = Rail::all(&node.host, &node.sysfs)?;
        let published = self.choose(&rails)?.into_iter().map(|rail| self.publish(&node, rail));
        let report = Report::of(published.collect::<Result<_>>()?);
        for problem in &report.problems {
            eprintln!("warning: {problem}");
        }
        Ok(report)
    }

    fn choose<'a>(&self, rails: &'a [Rail]) -> Result<Vec<&'a Rail>> {
        ensure!(
            !rails.is_empty(),
            "no interface here has an RDMA device: run this inside the pod, or `railyard doctor NAMESPACE/POD` on its node"
        );
        if self.interfaces.is_empty() {
            return Ok(rails.iter().collect());
        }
        let find = |name: &String| {
            let names = || listed(rails.iter().map(|rail| &rail.link.name));
            let rail = rails.iter().find(|rail| rail.link.name == *name);
            rail.ok_or_else(|| anyhow!("{name:?} is no interface with an RDMA device: use {}", names()))
        };
        self.interfaces.iter().map(find).collect()
    }

    fn publish(&self, node: &Node, rail: &Rail) -> Result<Published> {
        let is_wanted =
            |address: &IpAddr| self.family.is_none_or(|family| (family == Family::Ipv4) == address.is_ipv4());
        let address = addresses_of(&node.host.netlink, &rail.link)?.into_iter().find(is_wanted);
        let gid_index = match address {
            _ if !rail.is_roce() => Some(0),
            Some(address) => rail.gid_index(&node.sysfs, address)?,
            None => None,
        };
        let (interface, device) = (rail.link.name.clone(), rail.device.name.clone());
        Ok(Published { interface, device, port: rail.port.number, address, gid_index })
    }
}

impl Report {
    fn of(rails: Vec<Published>) -> Self {
        let each = |text: fn(&Published) -> String| rails.iter().map(text).collect::<Vec<_>>().join(",");
        let ports = each(|rail| format!("{}:{}", rail.device, rail.port));
        let shared = rails.iter().map(|rail| rail.gid_index).reduce(|one, next| one.filter(|_| one == next)).flatten();
        let variables = BTreeMap::from([
            // Without the `=`, NCCL would take mlx5_1 to mean mlx5_10 too.
            ("NCCL_IB_HCA", Some(format!("={ports}"))),
            (GID_INDEX, shared.map(|index| index.to_string())),
            ("UCX_NET_DEVICES", Some(ports)),
            ("RAILYARD_INTERFACES", Some(each(|rail| rail.interface.clone()))),
            (
                "RAILYARD_GID_INDEXES",
                Some(each(|rail| rail.gid_index.map(|index| index.to_string()).unwrap_or_default())),
            ),
        ]);
        let mut problems: Vec<String> = rails.iter().filter_map(Published::problem).collect();
        if problems.is_empty() && shared.is_none() {
            let indexes = rails.iter().filter_map(|rail| Some(format!("{} has {}", rail.interface, rail.gid_index?)));
            problems.push(format!(
                "the GID indexes differ ({}), so {GID_INDEX} is unset: NCCL 2.21 and later then choose one for each \
                 device; for other programs use RAILYARD_GID_INDEXES",
                listed(indexes)
            ));
        }
        Self { variables, rails, problems }
    }

    /// Returns only if the program cannot be run.
    fn exec(&self, program: &OsString, arguments: &[OsString]) -> Error {
        let mut job = process::Command::new(program);
        for (name, value) in &self.variables {
            match value {
                Some(value) => job.env(name, value),
                None => job.env_remove(name),
            };
        }
        Error::new(job.args(arguments).exec()).context(format!("cannot run {program:?}"))
    }

    fn as_shell(&self) -> String {
        let line = |(name, value): (&&str, &Option<String>)| match value {
            Some(value) => format!("export {name}='{}'", value.replace('\'', r"'\''")),
            None => format!("unset {name}"),
        };
        self.variables.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}

impl Published {
    fn problem(&self) -> Option<String> {
        let Self { interface, device, address, gid_index: None, .. } = self else { return None };
        let cause = address.map_or(format!("{interface} has no address to use"), |address| {
            format!("{device} has no RoCE v2 GID for {address} of {interface}")
        });
        Some(format!("{cause}, so {GID_INDEX} is unset: run `railyard doctor NAMESPACE/POD` on the node"))
    }
}
