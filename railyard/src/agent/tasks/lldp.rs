//! Listening for the LLDP frames of each PF's switch. The agent sends none, and needs no API server for this.

use std::collections::BTreeMap;
use std::iter::from_fn;
use std::sync::Arc;
use std::time::{Duration, Instant};

use addresses::node::Switches;
use anyhow::Result;
use model::Failures;
use netlink::{FrameSocket, Link, LldpFrame, Mac, Netlink, VfSetting};
use topology::Sysfs;

use crate::agent::context::Agent;
use crate::cluster::runner::Task;

/// More than a socket's buffer holds. A switch sends a few frames in a minute, and the kernel drops the rest of a flood.
const MAX_FRAMES_IN_A_RUN: usize = 1024;
const MAX_FRAME: usize = 9216;

/// What the other tasks read of a PF's switches.
type Summary = (Vec<String>, Option<String>);

pub struct LldpListener {
    /// By the name of the PF's link, which may be away.
    sockets: BTreeMap<String, Option<FrameSocket>>,
    listed_at: Option<Instant>,
    summaries: Vec<Summary>,
    /// Whether the plugins' file lags behind.
    is_unsaved: bool,
}

impl LldpListener {
    /// The other tasks start from what the last agent heard, so that a restart changes no label.
    pub fn new(agent: &Agent) -> Self {
        let mut switches = Switches::read(&agent.node.data_dir).unwrap_or_default();
        switches.resume(sandbox::uptime().unwrap_or_default());
        agent.shared.switches.send_replace(Arc::new(switches));
        Self {
            sockets: BTreeMap::new(),
            listed_at: None,
            summaries: Vec::new(),
            is_unsaved: false,
        }
    }

    fn list_pfs(&mut self) -> Result<()> {
        let sysfs = Sysfs::default();
        let pfs = sysfs.pci_devices()?.physical_functions.into_iter();
        let names = pfs.filter_map(|pf| sysfs.pf_link_name(&pf.into()).ok());
        let with_socket = |name: String| self.sockets.remove_entry(&name).unwrap_or((name, None));
        self.sockets = names.map(with_socket).collect();
        self.listed_at = Some(Instant::now());
        Ok(())
    }
}

/// The frames that have come from a switch since the last run.
fn receive(
    netlink: &Netlink,
    link: &Link,
    socket: &mut Option<FrameSocket>,
) -> Result<Vec<LldpFrame>> {
    let open = socket.take().filter(|socket| socket.is_on(link));
    let socket = socket.insert(open.map_or_else(|| FrameSocket::for_lldp(link), Ok)?);
    let mut buffer = [0; MAX_FRAME];
    let received = from_fn(|| socket.receive(&mut buffer).map(LldpFrame::parse));
    let mut frames = Vec::from_iter(received.take(MAX_FRAMES_IN_A_RUN).flatten());
    frames.retain(|frame| !frame.is_station);
    if !frames.is_empty() {
        let own = own_macs(netlink, link)?;
        frames.retain(|frame| !own.contains(&frame.source));
    }
    Ok(frames)
}

/// A NIC's own switch hands the PF what its firmware or a pod sends.
fn own_macs(netlink: &Netlink, link: &Link) -> Result<Vec<Mac>> {
    let of_vfs = netlink
        .settings_of_all_vfs(link.index)?
        .into_iter()
        .filter_map(|(_, setting)| match setting {
            VfSetting::Mac(mac) => Some(mac),
            _ => None,
        });
    Ok(of_vfs.chain(link.mac()).collect())
}

impl Task<Agent> for LldpListener {
    const NAME: &str = "lldp";
    // Shorter than it takes to move a cable.
    const MAX_PAUSE: Duration = Duration::from_secs(2);

    async fn run(&mut self, agent: &Agent) -> Result<()> {
        if self
            .listed_at
            .is_none_or(|then| then.elapsed() >= agent.interval)
        {
            self.list_pfs()?;
        }
        let (netlink, now, earlier) = (
            Netlink::open()?,
            sandbox::uptime()?,
            agent.shared.switches(),
        );
        let (mut switches, mut summaries, mut failures) =
            (Switches::clone(&earlier), Vec::new(), Failures::default());
        for (name, socket) in &mut self.sockets {
            let Some(link) = netlink
                .link_named(name)?
                .filter(|link| link.mac().is_some())
            else {
                continue;
            };
            let frames = failures.note(receive(&netlink, &link, socket));
            switches.update(&link, &frames.unwrap_or_default(), now);
            if switches.last_heard(name) != earlier.last_heard(name)
                && let Some(switch) = switches.last_heard(name)
            {
                log::info!("{name} is on {} port {}", switch.name, switch.port);
            }
            let last_heard = switches.last_heard(name).map(|switch| switch.name.clone());
            summaries.push((switches.on_name(name, now), last_heard));
        }
        if self.is_unsaved || switches != *earlier {
            // Only the networks that match by switch need the file, and their ADDs say that they lack it.
            let saved = switches.keep(&agent.node.data_dir);
            if let Err(error) = &saved
                && !self.is_unsaved
            {
                log::warn!("the PFs' switches are not kept for the plugins: {error:#}");
            }
            self.is_unsaved = saved.is_err();
        }
        agent.shared.switches.send_if_modified(|shared| {
            *shared = Arc::new(switches);
            summaries != self.summaries
        });
        self.summaries = summaries;
        failures.finish()
    }
}
