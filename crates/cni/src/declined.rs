//! How a plugin tells Railyard's IPAM that an address is in use already, as a DHCP client declines one.

use std::net::IpAddr;

use anyhow::{Context, Result};
use model::{ErrorKind, WithKind};
use serde::{Deserialize, Serialize};

use crate::Environment;

/// An address that the IPAM has just given, and that another host on the link answers for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declined {
    /// The address.
    pub address: IpAddr,
    /// The hardware address of the host that answers.
    pub mac: String,
}

impl Declined {
    /// The environment variable in which a repeated ADD lists the declined addresses, as JSON.
    pub const VARIABLE: &str = "RAILYARD_DECLINED";

    /// The addresses that a call declines.
    pub fn all_in(environment: &Environment) -> Result<Vec<Self>> {
        let Some(text) = environment.get(Self::VARIABLE) else {
            return Ok(Vec::new());
        };
        let parsed = serde_json::from_slice(text.as_encoded_bytes());
        parsed
            .with_context(|| format!("{} is {text:?}: unset it", Self::VARIABLE))
            .with_kind(ErrorKind::BadEnvironment)
    }
}
