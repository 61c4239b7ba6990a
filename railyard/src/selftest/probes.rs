//! Using the VF in its scratch namespace. Traffic goes only to the VF itself, or to its own PF.

use std::env;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use model::wait;
use netlink::{Link, NeighbourSocket};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::scratch::Scratch;
use super::subject::Subject;
use crate::host::rails::RdmaLink;

const TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const LINK_LOCAL: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);
const PERFTEST: &str = "ib_write_bw";
const PERFTEST_TIMEOUT: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(50);
/// From the block that RFC 2544 keeps for tests. The address is never announced.
const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));

/// The IPv6 link-local address of the PF, or of the bond or bridge above the PF, with the link that has the address.
pub fn address_of_pf(subject: &Subject) -> Result<(Ipv6Addr, Link)> {
    let netlink = &subject.node.host.netlink;
    let mut link = subject.node.pf_link(&subject.initial.device)?;
    while let Some(index) = link.controller
        && let Some(upper) = netlink.link_at(index)?
    {
        link = upper;
    }
    let link_local = netlink
        .addresses_of(link.index)?
        .into_iter()
        .find_map(|held| match held.address.ip() {
            IpAddr::V6(address) if address.is_unicast_link_local() => Some(address),
            _ => None,
        });
    let address = link_local.with_context(|| {
        format!(
            "{} has no IPv6 link-local address to answer from",
            link.name
        )
    })?;
    Ok((address, link))
}

/// Asks for the PF's address by neighbour discovery, which takes frames in both directions.
pub fn frames(subject: &Subject, scratch: &Scratch) -> Result<String> {
    let (address, pf) = address_of_pf(subject)?;
    let link = scratch.link()?;
    let socket = scratch
        .netns
        .namespace
        .run(|| NeighbourSocket::open(&link))?
        .context("its link is neither Ethernet nor IPoIB")?;
    // Without a source the question would be a probe for a duplicate, to which a PF that has only just come up would yield.
    let source = Ipv6Addr::from_bits(LINK_LOCAL.to_bits() | u128::from(subject.guid.0));
    let answers = socket.ask(&[address.into()], &[source.into()], ANSWER_TIMEOUT)?;
    ensure!(
        !answers.is_empty(),
        "{} does not answer neighbour discovery for {address}",
        pf.name
    );
    Ok(format!("{} answers", pf.name))
}

pub async fn loses_carrier(scratch: &Scratch) -> Result<bool> {
    // A link that has only just been set up has no carrier in any case.
    tokio::time::sleep(Duration::from_secs(1)).await;
    Ok(
        wait::until(TIMEOUT, || Ok((!scratch.link()?.has_carrier).then_some(())))
            .await?
            .is_some(),
    )
}

pub fn device_files(scratch: &Scratch) -> Result<String> {
    let files = scratch
        .netns
        .sysfs()?
        .rdma_files_of_names(&[rail_in(scratch)?.device.name])?;
    ensure!(
        !vf::uverbs_numbers(&files).is_empty(),
        "its RDMA device has no uverbs file: load ib_uverbs"
    );
    Ok(files.join(" "))
}

fn rail_in(scratch: &Scratch) -> Result<RdmaLink> {
    RdmaLink::all(&scratch.netns, &scratch.netns.sysfs()?)?
        .pop()
        .context("no RDMA port belongs to the link")
}

/// Gives the link an address, and returns its RDMA device with the index of that address's GID.
pub async fn gid(scratch: &Scratch) -> Result<(String, u32)> {
    let rail = rail_in(scratch)?;
    let sysfs = scratch.netns.sysfs()?;
    if !rail.is_roce() {
        return Ok((rail.device.name, 0));
    }
    scratch
        .netns
        .netlink
        .add_address(rail.link.index, ADDRESS.into())?;
    let index = wait::until(TIMEOUT, || rail.gid_index(&sysfs, ADDRESS)).await?;
    let index =
        index.with_context(|| format!("{} has no RoCE v2 GID for {ADDRESS}", rail.device.name))?;
    Ok((rail.device.name, index))
}

pub fn has_perftest() -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(PERFTEST).is_file())
}

/// RDMA writes from the VF to itself.
pub async fn rdma_traffic(scratch: &Scratch) -> Result<String> {
    let (device, index) = gid(scratch).await?;
    let start = |peer: &[&str]| {
        Command::new(PERFTEST)
            .args([
                "-d",
                &device,
                "-x",
                &index.to_string(),
                "-n",
                "50",
                "-s",
                "1024",
                "-F",
            ])
            .args(peer)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .map(Perftest)
    };
    scratch.netns.namespace.run(|| {
        // libibverbs reads sysfs, which shows the devices of the namespace that mounted sysfs.
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_SLAVE | MsFlags::MS_REC,
            None::<&str>,
        )?;
        mount(
            Some("sysfs"),
            "/sys",
            Some("sysfs"),
            MsFlags::empty(),
            None::<&str>,
        )?;
        let deadline = Instant::now() + PERFTEST_TIMEOUT;
        let mut server = start(&[])?;
        while !is_listening() {
            ensure!(
                !server.has_ended(deadline)?,
                "{PERFTEST} ended before it listened"
            );
        }
        let mut client = start(&["127.0.0.1"])?;
        while !client.has_ended(deadline)? {}
        Ok(format!("{PERFTEST} on {device}, to itself"))
    })
}

/// Nothing else in the namespace has a socket.
fn is_listening() -> bool {
    ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"]
        .iter()
        .any(|table| {
            // The first line is the header.
            std::fs::read_to_string(table).is_ok_and(|text| text.lines().count() > 1)
        })
}

/// A process that is killed on drop, and so does not keep the namespace alive.
struct Perftest(Child);

impl Perftest {
    /// Pauses briefly, and fails if the process has failed or outlasts the deadline.
    fn has_ended(&mut self, deadline: Instant) -> Result<bool> {
        thread::sleep(PAUSE);
        let Some(status) = self.0.try_wait()? else {
            ensure!(
                Instant::now() < deadline,
                "{PERFTEST} did not end in {} s",
                PERFTEST_TIMEOUT.as_secs()
            );
            return Ok(false);
        };
        let mut complaint = String::new();
        if let Some(mut stderr) = self.0.stderr.take() {
            stderr.read_to_string(&mut complaint)?;
        }
        ensure!(
            status.success(),
            "{PERFTEST} failed ({status}): {}",
            Vec::from_iter(complaint.split_whitespace()).join(" ")
        );
        Ok(true)
    }
}

impl Drop for Perftest {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
