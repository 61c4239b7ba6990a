//! What Railyard expects of a driver, one behaviour at a time.

use anyhow::{Context, Result, ensure};
use model::ErrorKind;
use netlink::{Mac, RdmaMode, VfLinkState, VfSetting, VlanProtocol};
use vf::{Outage, RdmaOrigin, RdmaSetting, RoceMode, VfRequest};

use super::TestOutcome;
use super::probes;
use super::scratch::{Scratch, ScratchAttachment};
use super::subject::Subject;

/// Below every link's usual MTU, and above the least that IPv6 takes.
const SMALL_MTU: u32 = 1400;

#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    ZeroGuid,
    Attach,
    Frames,
    Rebind,
    DeadNamespace,
    Mtu,
    Mac,
    SpoofCheck,
    Vlan,
    OuterVlan,
    MaxRate,
    MinRate,
    Trust,
    LinkState,
    Guid,
    RdmaName,
    DeviceFiles,
    Gid,
    RoceDefaults,
    TrafficClass,
    RdmaTraffic,
}

impl Behaviour {
    /// Each behaviour with its name in the report, in the order of testing.
    pub const ALL: [(Self, &str); 21] = [
        (Self::ZeroGuid, "mending a zero GUID"),
        (Self::Attach, "ADD, CHECK and DEL"),
        (Self::Frames, "frames reach the PF"),
        (Self::Rebind, "a rebind"),
        (Self::DeadNamespace, "return from a dead namespace"),
        (Self::Mtu, "mtu"),
        (Self::Mac, "mac"),
        (Self::SpoofCheck, "spoofchk"),
        (Self::Vlan, "vlan"),
        (Self::OuterVlan, "vlanProto 802.1ad"),
        (Self::MaxRate, "max_tx_rate"),
        (Self::MinRate, "min_tx_rate"),
        (Self::Trust, "trust"),
        (Self::LinkState, "link_state"),
        (Self::Guid, "guid"),
        (Self::RdmaName, "rdma.name"),
        (Self::DeviceFiles, "device files"),
        (Self::Gid, "a GID for an address"),
        (Self::RoceDefaults, "rdma.tos and rdma.roceMode"),
        (Self::TrafficClass, "rdma.trafficClass"),
        (Self::RdmaTraffic, "RDMA traffic"),
    ];

    /// The request that asks for the behaviour; none if a plain attachment shows the behaviour.
    fn request(self, subject: &Subject) -> Result<Option<VfRequest>> {
        let mut request = subject.plain_request();
        let mut set = |setting: VfSetting| {
            request
                .settings
                .retain(|other| setting.counterpart_in(&[*other]).is_none());
            request.settings.push(setting);
        };
        let vlan = |protocol| VfSetting::Vlan {
            id: 4094,
            qos: 0,
            protocol,
        };
        let [_, _, c, d, e, f, g, _] = subject.guid.0.to_be_bytes();
        match self {
            Self::SpoofCheck => set(VfSetting::SpoofCheck(true)),
            Self::Vlan => set(vlan(VlanProtocol::Dot1Q)),
            Self::OuterVlan => set(vlan(VlanProtocol::Dot1Ad)),
            Self::MaxRate => set(VfSetting::Rate { min: 0, max: 100 }),
            Self::MinRate => set(VfSetting::Rate { min: 100, max: 0 }),
            Self::Trust => set(VfSetting::Trust(true)),
            Self::LinkState => set(VfSetting::LinkState(VfLinkState::Disable)),
            Self::Mtu => request.mtu = Some(SMALL_MTU),
            Self::Mac => request.mac = Some(Mac([2, c, d, e, f, g])),
            Self::Guid => request.guid = Some(subject.guid),
            Self::RdmaName => request.rdma.name = Some("selftest_{vf}".to_owned().try_into()?),
            Self::RoceDefaults => {
                request.rdma.settings =
                    vec![RdmaSetting::RoceMode(RoceMode::V2), RdmaSetting::Tos(106)]
            }
            Self::TrafficClass => {
                request.rdma.settings = vec![RdmaSetting::TrafficClass(Some(106))]
            }
            _ => return Ok(None),
        }
        Ok(Some(request))
    }

    /// Why the behaviour cannot be tried on this VF, or could not be undone.
    fn obstacle(self, subject: &Subject) -> Option<String> {
        use Behaviour::*;
        let needs_ethernet = matches!(
            self,
            ZeroGuid | Mac | SpoofCheck | Vlan | OuterVlan | MaxRate | MinRate | Trust
        );
        let needs_roce = matches!(self, Gid | RoceDefaults | TrafficClass);
        let needs_rdma =
            needs_roce || matches!(self, ZeroGuid | RdmaName | DeviceFiles | RdmaTraffic);
        let reason = match self {
            _ if !subject.can_attach => "a plain ADD has failed",
            _ if subject.is_infiniband() && (needs_ethernet || needs_roce) => "only for Ethernet",
            Guid if !subject.is_infiniband() => "only for InfiniBand",
            _ if needs_rdma && !subject.has_usable_rdma => "the VF has no usable RDMA device",
            ZeroGuid if !subject.had_zero_guid() => "the VF has a GUID",
            Mac | SpoofCheck if subject.has_guid_from_elsewhere() => {
                "an admin MAC could replace the VF's GUID for good"
            }
            Rebind => return obstacle_to_rebind(subject),
            Frames => return obstacle_to_frames(subject),
            RdmaTraffic if !probes::has_perftest() => {
                "ib_write_bw is not on the PATH: install perftest"
            }
            _ => return None,
        };
        Some(reason.into())
    }

    /// Returns the outcome with its detail, or an error if the behaviour fails.
    pub async fn run(self, subject: &mut Subject) -> Result<(TestOutcome, String)> {
        if let Some(reason) = self.obstacle(subject) {
            return Ok((TestOutcome::Skipped, reason));
        }
        let result = self.attempt(subject).await;
        if result.is_err() {
            subject.can_attach &= self != Self::Attach;
            subject.has_usable_rdma &= self != Self::ZeroGuid;
        }
        result
    }

    async fn attempt(self, subject: &Subject) -> Result<(TestOutcome, String)> {
        let lock = subject.lock_idle().await?;
        let before = subject.state().await?;
        let attempt = if self == Self::Rebind {
            vf::idle::rebind(&subject.node, &subject.journal_store, &[lock]).await?;
            (TestOutcome::Passed, String::new())
        } else {
            // ADD takes the lock itself.
            drop(lock);
            self.attach_and_probe(subject).await?
        };
        if self != Self::ZeroGuid {
            subject
                .ensure_state(&before)
                .await
                .context("it was not undone")?;
        }
        Ok(attempt)
    }

    async fn attach_and_probe(self, subject: &Subject) -> Result<(TestOutcome, String)> {
        let request = self.request(subject)?;
        let is_optional = request.is_some();
        let request = request.unwrap_or_else(|| subject.plain_request());
        let scratch = Scratch::create()?;
        let attachment = ScratchAttachment::new(subject, request)?;
        let result = match attachment.attach(&scratch).await {
            Ok(result) => result,
            Err(error)
                if is_optional && ErrorKind::from_error(&error) == ErrorKind::UnsupportedField =>
            {
                return Ok((TestOutcome::Unsupported, format!("{error:#}")));
            }
            Err(error) => return Err(error.context("ADD failed")),
        };
        let probed = match attachment.verify(&scratch, &result) {
            Ok(()) => self.probe(subject, &scratch).await,
            Err(error) => Err(error.context("CHECK failed")),
        };
        // For `DeadNamespace`, the namespace ends here, before DEL.
        let living = (self != Self::DeadNamespace).then_some(scratch);
        attachment.detach().await.context("DEL failed")?;
        drop(living);
        Ok((TestOutcome::Passed, probed?))
    }

    /// Tests what ADD and CHECK take the driver's word for.
    async fn probe(self, subject: &Subject, scratch: &Scratch) -> Result<String> {
        let link = scratch.link()?;
        match self {
            Self::Attach => {
                let moves = subject.has_usable_rdma
                    && subject.initial.rdma_mode == Some(RdmaMode::Exclusive);
                let suffix = if moves {
                    ", and the RDMA device moved"
                } else {
                    ""
                };
                Ok(format!("mtu {}{suffix}", link.mtu))
            }
            Self::Frames | Self::SpoofCheck | Self::Mac
                if obstacle_to_frames(subject).is_none() =>
            {
                probes::frames(subject, scratch)
            }
            Self::LinkState => {
                ensure!(
                    probes::loses_carrier(scratch).await?,
                    "the link has carrier, though its state is disable"
                );
                Ok(String::new())
            }
            Self::DeviceFiles => probes::device_files(scratch),
            Self::Gid => probes::gid(scratch)
                .await
                .map(|(device, index)| format!("index {index} of {device}")),
            Self::RdmaTraffic => probes::rdma_traffic(scratch).await,
            _ => Ok(String::new()),
        }
    }
}

fn obstacle_to_rebind(subject: &Subject) -> Option<String> {
    let original = &subject.initial.original;
    let rdma = original.rdma.as_ref()?;
    if rdma.origin != RdmaOrigin::Function {
        return Some("its RDMA device would end with its link".into());
    }
    if subject.has_guid_from_elsewhere() && original.admin_mac().is_some_and(Mac::is_assignable) {
        return Some("it could take a new GUID from its admin MAC".into());
    }
    // bnxt_re makes its GUID from the link's MAC as IPv6 does, and a VF without an admin MAC draws one at each bind.
    let [first, ..] = rdma.guid.0.to_be_bytes();
    if original
        .link
        .as_ref()?
        .mac
        .is_some_and(|mac| !rdma.guid.is_blank() && mac.0[0] ^ 2 == first)
    {
        return Some("it could take a new GUID from a new MAC".into());
    }
    let gap = subject
        .node
        .sysfs
        .uverbs_gap_below(rdma.uverbs.as_ref()?)
        .ok()??;
    Some(format!("it would become {gap}, which is free"))
}

fn obstacle_to_frames(subject: &Subject) -> Option<String> {
    if subject
        .initial
        .original
        .settings
        .iter()
        .any(|setting| matches!(setting, VfSetting::Vlan { id: 1.., .. }))
    {
        return Some("the VF is in a VLAN".into());
    }
    if let Some(link) = subject.representor()
        && link.controller.is_none()
        && let Some(outage) = Outage::from_representor(link)
    {
        return Some(outage.cause);
    }
    let error = probes::address_of_pf(subject).err()?;
    Some(format!("{error:#}"))
}
