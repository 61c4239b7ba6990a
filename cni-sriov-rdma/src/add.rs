//! ADD: parse, plan, journal, apply.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cni::{Call, Ipam};
use log::{error, info, warn};
use model::{Attachment, ErrorKind, Interface, InterfaceName, NetworkResult};
use netlink::{Link, RdmaMode};
use sandbox::record::Found;
use sandbox::{Observer, Owner, open_namespace};
use topology::DeviceId;
use vf::{
    AllocationCheckpoint, DeviceLock, HostDevices, IpamCall, Isolation, Journal, JournalStore,
    NetnsHandle, Observed, Plan, Role, upstream, wait,
};

use crate::config::{self, CompatMode, Readiness, Settings};
use crate::inspection::Inspection;
use crate::readiness::Watch;
use crate::{addressing, device_info};

/// One ADD, once its input is known to be good.
struct Add<'a> {
    call: &'a Call,
    netns: &'a Path,
    owner: Owner,
    settings: Settings,
    data_dir: PathBuf,
    journal_store: JournalStore,
    node: HostDevices,
    pod: NetnsHandle,
}

pub async fn add(call: &Call, attachment: &Attachment, netns: &Path) -> Result<NetworkResult> {
    config::start_log(call);
    let settings = Settings::of(call)?;
    settings
        .warnings
        .iter()
        .for_each(|warning| warn!("{warning}"));
    let (previous, ipam) = match settings.compat_mode {
        CompatMode::Rdma => (call.required_previous_result()?, None),
        CompatMode::Railyard => (call.previous_result()?.unwrap_or_default(), Ipam::of(call)?),
        CompatMode::Sriov | CompatMode::IbSriov => (NetworkResult::default(), Ipam::of(call)?),
    };
    ensure!(
        settings.device.is_some() || settings.compat_mode == CompatMode::Rdma,
        config::missing_device()
    );
    ipam.as_ref().map(Ipam::executable).transpose()?;
    let (node, pod) = (
        HostDevices::open()?,
        NetnsHandle::enter(open_namespace(netns)?)?,
    );
    let data_dir = config::data_dir(call);
    let journal_store = JournalStore::new(&data_dir, &call.environment);
    let add = Add {
        call,
        netns,
        owner: Owner::new(&call.network, attachment),
        settings,
        data_dir,
        journal_store,
        node,
        pod,
    };
    add.run(previous, ipam)
        .await
        .inspect_err(|error| error!("ADD of {} failed: {error:#}", add.owner))
}

impl Add<'_> {
    async fn run(&self, previous: NetworkResult, ipam: Option<Ipam>) -> Result<NetworkResult> {
        let (request, ifname) = (&self.settings.request, &self.owner.ifname);
        let device = self
            .settings
            .device
            .clone()
            .map_or_else(|| device_under(&self.pod, ifname), Ok)?;
        let index = self.node.identify(&device, request)?;
        if request.role == Role::Function && self.pod.netlink.link_named(ifname.as_str())?.is_some()
        {
            let message = format!(
                "CNI_IFNAME is \"{ifname}\", which the pod already has: choose another name"
            );
            return Err(ErrorKind::BadEnvironment.error(message));
        }
        let reservation = self
            .journal_store
            .reserve(&self.node, (&device, index), request, &self.owner)
            .await?;
        let lock = DeviceLock::acquire(&device).await?;
        if request.role == Role::RdmaOnly && self.has_rdma_already(&lock)? {
            return Ok(previous);
        }
        self.reclaim(&lock).await?;
        let observed = self
            .node
            .observe((&device, index), request, &self.pod, ifname)
            .await?;
        let ipam = self.usable_ipam(ipam, &observed)?;
        let mut journal = self.journal(self.plan(&observed)?, ipam.as_ref())?;
        let readiness = self
            .settings
            .readiness
            .behind_representor(request, &observed)?;
        self.journal_store.write(&lock, &journal)?;
        drop(reservation);

        match self
            .attach((&lock, &mut journal), &observed, &readiness, ipam.as_ref())
            .await
        {
            Ok(own) => {
                drop(lock);
                if ipam.is_some() {
                    self.journal_store
                        .pay_debts_in_passing(&self.owner.network)
                        .await;
                }
                Ok(append(previous, own))
            }
            Err(error) => {
                if let Err(left) = self
                    .journal_store
                    .release(&self.node, &lock, journal, ipam.as_ref())
                    .await
                    .flatten()
                {
                    warn!("a later call will finish undoing {device}: {left:#}");
                }
                Err(error)
            }
        }
    }

    /// True where `rdma` follows `cni-sriov-rdma` in a chain.
    fn has_rdma_already(&self, lock: &DeviceLock) -> Result<bool> {
        let found = self.journal_store.read(&lock.entry(Role::Function))?;
        Ok(
            matches!(found, Found::Whole(journal) if journal.owner == self.owner && journal.plan.moves_rdma()),
        )
    }

    /// Undoes what earlier owners left, so that their values are not taken for the device's own.
    async fn reclaim(&self, lock: &DeviceLock) -> Result<()> {
        let own_role = self.settings.request.role;
        for role in [Role::RdmaOnly, Role::Function]
            .into_iter()
            .filter(|role| *role <= own_role)
        {
            // The same owner may try again after a killed ADD, but never loses a device that it is using.
            let is_in_use = role == Role::Function && self.pod.link_of(lock.device())?.is_some();
            self.journal_store
                .reclaim(&self.node, lock, role, (!is_in_use).then_some(&self.owner))
                .await?;
        }
        upstream::reclaim(&self.node, lock, own_role).await
    }

    /// The kubelet does not ask its device plugin again when it retries a sandbox, so each ADD compares for itself.
    fn plan(&self, observed: &Observed) -> Result<Plan> {
        let mut plan = Plan::new(&self.settings.request, observed, &self.owner.ifname)?;
        if let Some(pod) = self
            .call
            .arguments
            .pod()
            .filter(|_| plan.uverbs().is_some())
        {
            let promises = AllocationCheckpoint::read(&self.data_dir, Path::new(kubelet::FOLDER));
            self.node.hold_to(
                &promises.for_pod(&pod, &plan.device)?.unwrap_or_default(),
                &mut plan,
            )?;
        }
        Ok(plan)
    }

    fn usable_ipam(&self, ipam: Option<Ipam>, observed: &Observed) -> Result<Option<Ipam>> {
        let is_infiniband = self.settings.compat_mode == CompatMode::IbSriov
            || observed
                .uplink
                .as_ref()
                .is_none_or(|uplink| uplink.is_infiniband);
        match ipam {
            Some(_) if is_infiniband && observed.original.is_userspace() => Ok(None),
            Some(ipam) if is_infiniband && ipam.name() == "dhcp" => Err(ErrorKind::UnsupportedField
                .error("ipam.type is \"dhcp\", which does not work over IPoIB: use ipam-whereabouts-rs")),
            ipam => Ok(ipam),
        }
    }

    fn journal(&self, plan: Plan, ipam: Option<&Ipam>) -> Result<Journal> {
        Ok(Journal {
            owner: self.owner.clone(),
            pod: self.call.arguments.pod(),
            sandbox: Observer::new()?.identify(&self.pod.namespace, self.netns)?,
            role: self.settings.request.role,
            instance: self.node.sysfs.instance(&plan.device),
            plan,
            ipam: ipam.map(|ipam| IpamCall::of(self.call, ipam)),
            device_info: self.settings.device_info.clone(),
            is_released: false,
        })
    }

    async fn attach(
        &self,
        (lock, journal): (&DeviceLock, &mut Journal),
        observed: &Observed,
        readiness: &Readiness,
        ipam: Option<&Ipam>,
    ) -> Result<NetworkResult> {
        self.journal_store.prepare_to_take(journal).await?;
        let (plan, ifname) = (&journal.plan, &self.owner.ifname);
        let (granted, applied) = wait::alongside(
            addressing::take(ipam),
            self.node.apply(plan, &self.pod, ifname),
        )
        .await;
        if let (Err(_), Some(ipam)) = (&granted, ipam) {
            _ = self
                .journal_store
                .give_back_unrecorded(self.call, &self.owner, ipam)
                .await;
            journal.ipam = None;
        }
        let mut result = applied.and(granted)?;
        let (node, pod, request) = (&self.node, &self.pod, &self.settings.request);
        if let Some(link) = &pod.netlink.link_named(ifname.as_str())? {
            Watch {
                node,
                pod,
                plan,
                link,
                readiness,
            }
            .bring_into_service(&mut result, ipam)
            .await?;
        }
        let link = pod.netlink.link_named(ifname.as_str())?;
        let inspection = Inspection {
            node,
            pod,
            ifname,
            link: link.as_ref(),
            request,
            readiness,
        };
        if let Some(plan) = inspection.without_unmet_mtu(plan)? {
            journal.plan = plan;
            self.journal_store.write(lock, journal)?;
        }
        let plan = &journal.plan;
        inspection.confirm(plan)?;
        if let Some(path) = &journal.device_info {
            device_info::write(path, plan, self.node.sysfs.pf_of(&plan.device)?)?;
        }
        let rdma = match (
            plan.rdma_name(),
            observed.rdma_mode,
            self.settings.request.rdma.isolation,
        ) {
            (Some(name), ..) if plan.moves_rdma() => format!(", with {name}"),
            (Some(name), Some(RdmaMode::Shared), Isolation::Auto) => {
                format!(
                    "; {name} stays visible to every pod, since the node's RDMA namespace mode is shared"
                )
            }
            _ => String::new(),
        };
        info!("{} is {}{rdma}", plan.device, self.owner);
        if journal.role == Role::Function {
            result.interfaces = vec![self.interface(plan, link.as_ref())];
        }
        Ok(result)
    }

    fn interface(&self, plan: &Plan, link: Option<&Link>) -> Interface {
        let Settings {
            compat_mode,
            request,
            ..
        } = &self.settings;
        let admin_mac = plan.original.admin_mac().filter(|mac| mac.is_assignable());
        let bytes = link
            .map(|link| link.hardware_address.clone())
            .or(request.mac.or(admin_mac).map(|mac| mac.0.into()));
        let mac = bytes.map(|bytes| {
            bytes
                .iter()
                .map(|byte| format!("{byte:02x}"))
                .collect::<Vec<_>>()
                .join(":")
        });
        let is_detailed = *compat_mode != CompatMode::IbSriov;
        let has_pci_id =
            *compat_mode == CompatMode::Railyard && matches!(plan.device, DeviceId::Pci(_));
        Interface {
            name: self.owner.ifname.to_string(),
            mac: mac.filter(|_| is_detailed),
            // IPoIB learns its MTU as it gets carrier.
            mtu: link
                .filter(|link| is_detailed && (link.has_carrier || !link.is_infiniband))
                .map(|link| link.mtu),
            sandbox: Some(self.netns.to_string_lossy().into_owned()),
            pci_id: has_pci_id.then(|| plan.device.to_string()),
            ..Interface::default()
        }
    }
}

/// The device of the pod's link, or of the link that it is stacked on, or of the first port of a bond.
fn device_under(pod: &NetnsHandle, ifname: &InterfaceName) -> Result<DeviceId> {
    let links = pod.netlink.links()?;
    let top = links
        .iter()
        .find(|link| link.name == ifname.as_str())
        .ok_or_else(config::missing_device)?;
    let is_under =
        |link: &&Link| link.controller == Some(top.index) || top.lower == Some(link.index);
    let mut candidates = [top].into_iter().chain(links.iter().filter(is_under));
    candidates
        .find_map(|link| link.device.as_ref()?.parse().ok())
        .ok_or_else(config::missing_device)
}

fn append(mut result: NetworkResult, own: NetworkResult) -> NetworkResult {
    let interface = i32::try_from(result.interfaces.len()).ok();
    result.interfaces.extend(own.interfaces);
    result.ips.extend(
        own.ips
            .into_iter()
            .map(|ip| model::IpConfig { interface, ..ip }),
    );
    result.routes.extend(own.routes);
    if own.dns != model::Dns::default() {
        result.dns = own.dns;
    }
    result
}
