//! The verbs: parse, plan, apply.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use addresses::config::{Addressing, Request, Source};
use addresses::deadline::Deadline;
use addresses::node::{ForeignRanges, NodeState};
use addresses::plan::{Host, Pool};
use addresses::store::Query;
use anyhow::{Result, bail};
use cni::{Call, Declined, Plugin};
use model::{Attachment, ErrorKind, NetworkResult, WithKind};
use sandbox::{Observer, Owner, open_namespace};

use crate::context::Context;

/// How long an address that something else answers for is kept from pods.
const DECLINED_FOR: Duration = Duration::from_mins(10);

pub struct Whereabouts;

impl Plugin for Whereabouts {
    const ABOUT: &str = concat!(
        "ipam-whereabouts-rs ",
        env!("CARGO_PKG_VERSION"),
        ": ",
        env!("CARGO_PKG_DESCRIPTION")
    );
    /// Above the longest `timeout`, and below what a calling plugin waits.
    const TIME_LIMIT: Duration = Duration::from_secs(38);

    async fn add(
        &self,
        call: &Call,
        attachment: &Attachment,
        netns: &Path,
    ) -> Result<NetworkResult> {
        let (context, addressing) = Context::of(call)?;
        addressing
            .ignored
            .iter()
            .for_each(|mistake| log::warn!("ignored: {mistake}"));
        let request = Request::of(call)?;
        let deadline = Deadline::with_time_to_undo(context.settings.timeout);
        let sandbox = Some(Observer::new()?.identify(&open_namespace(netns)?, netns)?);
        let pod_holder = context.node.identity().pod_holder(
            Owner::new(&call.network, attachment),
            call.arguments.pod(),
            sandbox,
        );
        context
            .recent
            .set_fully_recorded(&attachment.container_id, false)
            .await;

        let outcome = async {
            context.settings.ensure_meant_namespace()?;
            let mut host = Host::observe(&pod_holder.node, &call.config, &addressing)?;
            let pools = context.pools(&addressing, &mut host, &deadline).await?;
            // Under whereabouts' name, those ranges have become this executable's own.
            if !call.is_invoked_as("whereabouts") {
                ForeignRanges::read(&context.settings.data_dir)
                    .ensure_apart(&addressing.space, &pools)?;
            }
            let plan = addressing.plan(pools, &request, &host)?;
            // A requested address is given again, so that the pod gets it as soon as the other host has left.
            let can_be_replaced = |it: &Declined| {
                plan.wants
                    .iter()
                    .all(|want| want.requested != Some(it.address))
            };
            for declined in Declined::all_in(&call.environment)?
                .into_iter()
                .filter(can_be_replaced)
            {
                let expires = (SystemTime::UNIX_EPOCH.elapsed()? + DECLINED_FOR).as_secs();
                let reason = format!("{} answers for it", declined.mac);
                context
                    .allocator(&deadline)
                    .decline(&pod_holder.owner, declined.address, &reason, expires)
                    .await?;
            }
            let given = context
                .allocator(&deadline)
                .add(&pod_holder, &addressing.space, &plan.wants)
                .await?;
            log::info!("ADD {}: gave {pod_holder} {given:?}", pod_holder.owner);
            plan.result(&given)
        };
        let outcome = outcome
            .await
            .inspect_err(|error| log::error!("ADD {}: {error:#}", pod_holder.owner));
        match &outcome {
            Ok(_) => context.after_success(&deadline).await,
            Err(error) => {
                context
                    .after_failed_add(&pod_holder.owner, ErrorKind::from_error(error))
                    .await
            }
        }
        outcome
    }

    async fn del(&self, call: &Call, attachment: &Attachment, _: Option<&Path>) -> Result<()> {
        let owner = Owner::new(&call.network, attachment);
        let context = Context::for_teardown(call, &owner)?;
        // A runtime that has a result has seen an ADD succeed, whatever the node remembers.
        if call.config.get("prevResult").is_some() || !context.has_nothing_for(&owner) {
            context
                .del(&owner)
                .await
                .inspect_err(|error| log::error!("DEL {owner}: {error:#}"))?;
        }
        log::info!("DEL {owner}: done");
        Ok(())
    }

    async fn check(&self, call: &Call, attachment: &Attachment, netns: &Path) -> Result<()> {
        let (context, addressing) = Context::of(call)?;
        open_namespace(netns)?;
        let previous = call.required_previous_result()?;
        if matches!(&addressing.source, Source::Ranges(ranges) if ranges.is_empty()) {
            return Ok(());
        }
        let is_static = |address: &IpAddr| {
            addressing
                .statics
                .iter()
                .any(|ip| ip.address.ip() == *address)
        };
        let addresses = previous
            .ips_of(&attachment.ifname)
            .map(|ip| ip.address.ip());
        let addresses: Vec<IpAddr> = addresses.filter(|address| !is_static(address)).collect();
        let (owner, deadline) = (
            Owner::new(&call.network, attachment),
            Deadline::after(context.settings.timeout),
        );
        let is_managed = |address| addressing.is_in_a_range(address);
        context
            .allocator(&deadline)
            .check(&owner, &addressing.space, &addresses, is_managed)
            .await
    }

    async fn gc(&self, call: &Call, valid: Option<&[Attachment]>) -> Result<()> {
        let (context, _) = Context::of(call)?;
        let deadline = Deadline::after(context.settings.timeout);
        match valid {
            Some(valid) => {
                context
                    .allocator(&deadline)
                    .gc(&call.network, valid)
                    .await?
            }
            None => _ = context.allocator(&deadline).sweep().await?,
        }
        context.after_success(&deadline).await;
        Ok(())
    }

    async fn status(&self, call: &Call) -> Result<()> {
        let (context, addressing) = Context::of(call)?;
        readiness(call, &context, &addressing)
            .await
            .with_kind(ErrorKind::Unavailable)
    }
}

/// Fails if the store does not answer, or if every way in which an ADD could go ends in a full range.
async fn readiness(call: &Call, context: &Context, addressing: &Addressing) -> Result<()> {
    let deadline = Deadline::after(context.settings.timeout);
    let allocator = context.allocator(&deadline);
    let mut host = Host::observe(&context.settings.node_name, &call.config, addressing)?;
    // STATUS usually comes without a device, so any ToR may be the next ADD's.
    let choices: Vec<Vec<Pool>> = match &addressing.source {
        Source::Tors(tors) if addressing.needs_pf() && host.pf.is_none() => tors
            .iter()
            .map(|tor| addressing.pools_of(tor, &host.addresses))
            .collect(),
        Source::PfSubnets(_) if host.pf.is_none() => {
            return allocator
                .session
                .list(&Query::Node(host.node))
                .await
                .map(drop);
        }
        _ => vec![context.pools(addressing, &mut host, &deadline).await?],
    };
    let mut shortage = String::new();
    for pools in &choices {
        match allocator.shortage(&addressing.space, pools).await? {
            Some(reason) => shortage = reason,
            None => return Ok(()),
        }
    }
    bail!(shortage)
}
