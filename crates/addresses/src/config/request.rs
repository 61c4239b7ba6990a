//! What a pod asks for. Its author controls all of this.

use std::net::IpAddr;

use anyhow::{Context, Error, Result, ensure};
use cni::Call;
use ipnetwork::IpNetwork;
use model::{ErrorKind, UnknownKeys, WithKind};
use serde::Deserialize;

use super::keys::{List, MAX_ADDRESSES};
use super::{parse_address, parse_cidr};

/// The addresses that a pod wants.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The first of `runtimeConfig.ips`, `args.cni.ips` and `IP=` that has any.
    pub addresses: Vec<Requested>,
    /// `GATEWAY=`, for addresses that have no Lease.
    pub gateways: Vec<IpAddr>,
}

/// One requested address.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Requested {
    /// The address.
    pub address: IpAddr,
    /// The same with its prefix length, if one was given.
    pub cidr: Option<IpNetwork>,
}

impl TryFrom<String> for Requested {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let cidr = text.contains('/').then(|| parse_cidr(&text)).transpose()?;
        Ok(Self {
            address: cidr.map_or_else(|| parse_address(&text), |cidr| Ok(cidr.ip()))?,
            cidr,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ips {
    ips: List<Requested, MAX_ADDRESSES>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args {
    cni: Ips,
}

impl Request {
    /// The request in a call.
    pub fn of(call: &Call) -> Result<Self> {
        let runtime: Ips = call
            .config
            .section("runtimeConfig", UnknownKeys::Ignore)?
            .unwrap_or_default();
        let args: Args = call
            .config
            .section("args", UnknownKeys::Ignore)?
            .unwrap_or_default();
        let listed = argument(call, "IP", |text| text.to_owned().try_into())?;
        let addresses = [runtime.ips.0, args.cni.ips.0, listed]
            .into_iter()
            .find(|list| !list.is_empty());
        Ok(Self {
            addresses: addresses.unwrap_or_default(),
            gateways: argument(call, "GATEWAY", parse_address)?,
        })
    }
}

fn argument<T>(call: &Call, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let items = call
        .arguments
        .get(key)
        .unwrap_or_default()
        .split(',')
        .filter(|item| !item.trim().is_empty());
    let each = items.enumerate().map(|(index, item)| {
        ensure!(
            index < MAX_ADDRESSES,
            "CNI_ARGS has a long {key}=: list at most {MAX_ADDRESSES} addresses"
        );
        parse(item).with_context(|| format!("CNI_ARGS has {item:?} in {key}="))
    });
    each.collect::<Result<_>>()
        .with_kind(ErrorKind::BadEnvironment)
}
