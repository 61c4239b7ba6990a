//! `railyard env`.

mod variables;

use std::ffi::OsString;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process;

use anyhow::{Error, Result, anyhow, ensure};
use netlink::{RdmaDevice, RdmaPort};
use topology::Gid;
use vf::{HostDevices, published_tos};

use crate::host::rails::{Rail, addresses_of, ports_in};
use crate::report::ExitStatus;
use crate::report::finding::listed;
use crate::report::output::Output;
use variables::{Published, Report};

/// Inside a pod: run a job with the variables that point NCCL, UCX and Open MPI at its rails, or print them
///
/// It needs no privilege and no cluster. Without rails it fails, and runs nothing. Where one GID index does not serve
/// every rail, it says so and unsets NCCL_IB_GID_INDEX; it then still runs the job, or exits with 3 after printing.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  railyard env -- torchrun train.py
  mpirun -H worker-0,worker-1 railyard env -- ./job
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

impl Command {
    pub fn run(self, output: Output) -> Result<ExitStatus> {
        let report = self.report();
        if let Some((program, arguments)) = self.job.split_first() {
            return Err(exec(&report?, program, arguments));
        }
        if report.is_err() && output == Output::Table {
            // `eval "$(railyard env)"` loses the exit status, and succeeds on no text.
            output.print(&(), |()| "false".to_owned())?;
        }
        let report = report?;
        output.print(&report, Report::as_shell)?;
        Ok(if report.problems.is_empty() {
            ExitStatus::Fine
        } else {
            ExitStatus::Faults
        })
    }

    fn report(&self) -> Result<Report> {
        let node = HostDevices::open()?;
        let rails = Rail::all(&node.host, &node.sysfs)?;
        let published: Vec<Published> = match rails[..] {
            [] if self.interfaces.is_empty() => self.shared_hcas(&node)?,
            _ => self
                .choose(&rails)?
                .into_iter()
                .map(|rail| self.publish(&node, rail))
                .collect::<Result<_>>()?,
        };
        ensure!(
            !published.is_empty(),
            "no interface here has an RDMA device, and no HCA is shared with it: run this inside the pod, or `railyard \
             doctor NAMESPACE/POD` on its node"
        );
        let report = Report::of(published);
        for problem in &report.problems {
            eprintln!("warning: {problem}");
        }
        Ok(report)
    }

    fn choose<'a>(&self, rails: &'a [Rail]) -> Result<Vec<&'a Rail>> {
        if self.interfaces.is_empty() {
            return Ok(rails.iter().collect());
        }
        let find = |name: &String| {
            let names = || listed(rails.iter().map(|rail| &rail.link.name));
            let rail = rails.iter().find(|rail| rail.link.name == *name);
            rail.ok_or_else(|| {
                anyhow!(
                    "{name:?} is no interface with an RDMA device: use {}",
                    names()
                )
            })
        };
        self.interfaces.iter().map(find).collect()
    }

    fn wants(&self, address: IpAddr) -> bool {
        self.family
            .is_none_or(|family| (family == Family::Ipv4) == address.is_ipv4())
    }

    /// For a pod that has the files of the node's HCAs, and no link on them. It sends from the node's own GIDs.
    fn shared_hcas(&self, node: &HostDevices) -> Result<Vec<Published>> {
        let has_file =
            |(device, port): &(RdmaDevice, RdmaPort)| port.is_active && has_file_of(node, device);
        let mut published = Vec::new();
        for (device, port) in ports_in(&node.host)?.into_iter().filter(has_file) {
            let gids: Vec<Gid> = node
                .sysfs
                .gids(&device.name)?
                .filter(|gid| gid.port == port.number)
                .collect();
            let is_link_local =
                |gid: &Gid| matches!(gid.address, IpAddr::V6(ip) if ip.is_unicast_link_local());
            let routable = gids
                .iter()
                .filter(|gid| gid.is_roce_v2 && !is_link_local(gid) && self.wants(gid.address));
            // The first GID is of the port's own link. Those of other links may be other pods'.
            let best = routable.min_by_key(|gid| (gid.link != gids[0].link, gid.address.is_ipv6()));
            let is_infiniband = device.protocol.as_deref() == Some("ib");
            published.extend(best.or(gids.first().filter(|_| is_infiniband)).map(|gid| {
                Published {
                    interface: gid.link.clone().unwrap_or_default(),
                    address: (!is_infiniband).then_some(gid.address),
                    gid_index: Some(gid.index),
                    tos: None,
                    is_soft: node.sysfs.is_soft_roce(&device.name),
                    device: device.name,
                    port: port.number,
                }
            }));
        }
        Ok(published)
    }

    fn publish(&self, node: &HostDevices, rail: &Rail) -> Result<Published> {
        ensure!(
            has_file_of(node, &rail.device),
            "this container has no file in /dev/infiniband for {} of {}, so the job could not use it: ask for the VF in \
             this container's resources, and set isRdma in the device config's selector",
            rail.device.name,
            rail.link.name
        );
        let address = addresses_of(&node.host.netlink, &rail.link)?
            .into_iter()
            .find(|&address| self.wants(address));
        let gid_index = match address {
            _ if !rail.is_roce() => Some(0),
            Some(address) => rail.gid_index(&node.sysfs, address)?,
            None => None,
        };
        let (interface, device) = (rail.link.name.clone(), rail.device.name.clone());
        let is_soft = node.sysfs.is_soft_roce(&device);
        let tos = published_tos(&node.host, &device)?;
        Ok(Published {
            interface,
            device,
            port: rail.port.number,
            address,
            gid_index,
            tos,
            is_soft,
        })
    }
}

fn has_file_of(node: &HostDevices, device: &RdmaDevice) -> bool {
    let file = node
        .host
        .rdma
        .as_ref()
        .and_then(|rdma| rdma.uverbs_name(device.index).ok()?);
    file.is_some_and(|file| Path::new("/dev/infiniband").join(file).exists())
}

/// Returns only if the program cannot be run.
fn exec(report: &Report, program: &OsString, arguments: &[OsString]) -> Error {
    let mut job = process::Command::new(program);
    for (name, value) in &report.variables {
        match value {
            Some(value) => job.env(name, value),
            None => job.env_remove(name),
        };
    }
    Error::new(job.args(arguments).exec()).context(format!("cannot run {program:?}"))
}
