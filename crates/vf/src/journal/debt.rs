//! Addresses that could not be given back when their device was.
//!
//! A debt is a file of its own, so that the device's journal can end and the next pod can have the device.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use cni::{Call, Code, Config, Ipam, NetworkName};
use log::warn;
use sandbox::record::{self, Found, Record};
use sandbox::{Lock, Owner};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Journal, LOCK_PATIENCE, LOCKS, Ledger};
use crate::Failures;

/// What a call may spend on the debts of others.
const ERRAND_TIME: Duration = Duration::from_secs(10);

/// What it takes to send an IPAM a DEL later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpamCall {
    /// Its stdin.
    pub config: String,
    /// `CNI_ARGS`.
    pub arguments: String,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Debt {
    pub owner: Owner,
    pub ipam: IpamCall,
}

impl Record for Debt {
    const VERSION: u32 = 1;
    // The runtime has been told that all is done, so nothing else remembers the address.
    const IS_DURABLE: bool = true;
}

impl IpamCall {
    /// The IPAM's part in `call`.
    pub fn of(call: &Call, ipam: &Ipam) -> Self {
        let arguments = call.environment.get("CNI_ARGS").map(|text| text.to_string_lossy().into_owned());
        Self { config: String::from_utf8_lossy(ipam.stdin()).into_owned(), arguments: arguments.unwrap_or_default() }
    }

    /// Whether `ipam` is set up as this call's was. A NAD can be edited while its pods run.
    fn is_like(&self, ipam: &Ipam) -> bool {
        let section = |config: &[u8]| Config::parse(config, "").ok()?.get("ipam").cloned();
        section(self.config.as_bytes()) == section(ipam.stdin())
    }
}

impl Ledger {
    fn debts(&self) -> PathBuf {
        self.folder.join("owed")
    }

    fn debt_of(&self, owner: &Owner) -> PathBuf {
        self.debts().join(format!("{}.json", owner.key()))
    }

    /// Sends the journal's IPAM a DEL, or else notes the debt.
    pub(super) async fn give_back(&self, journal: &Journal, present: Option<&Ipam>) -> Result<()> {
        let Journal { owner, ipam: Some(saved), .. } = journal else { return Ok(()) };
        let outcome = match present.filter(|ipam| saved.is_like(ipam)) {
            Some(ipam) => ipam.del().await,
            None if self.has_taken_addresses_again(journal)? => Ok(()),
            None => self.replay(owner, saved).await,
        };
        self.settle(owner, saved, outcome)
    }

    /// An IPAM knows only the owner, so a DEL for its dead attachment would free its addresses on another device.
    fn has_taken_addresses_again(&self, old: &Journal) -> Result<bool> {
        let is_newer = |new: &Journal| {
            new.owner == old.owner && new.plan.device != old.plan.device && new.ipam.is_some() && !new.is_released
        };
        Ok(self.entries()?.iter().any(|entry| matches!(self.read(entry), Ok(Found::Whole(new)) if is_newer(&new))))
    }

    /// Sends a DEL for an owner that no journal names, or whose IPAM refused its ADD.
    ///
    /// Only a store that is out of reach makes a debt: one for a config that cannot work would never be paid.
    pub async fn give_back_unrecorded(&self, call: &Call, owner: &Owner, ipam: &Ipam) -> Result<()> {
        match ipam.del().await {
            Err(error) if Code::of(&error) != Code::TRY_LATER => Err(error),
            outcome => self.settle(owner, &IpamCall::of(call, ipam), outcome),
        }
    }

    fn settle(&self, owner: &Owner, ipam: &IpamCall, outcome: Result<()>) -> Result<()> {
        match outcome {
            Ok(()) if !self.debts().exists() => Ok(()),
            Ok(()) => record::remove(&self.debt_of(owner)),
            Err(error) => {
                warn!("the addresses of {owner} will be given back by a later call: {error:#}");
                record::write(&self.debt_of(owner), &Debt { owner: owner.clone(), ipam: ipam.clone() })
            }
        }
    }

    async fn replay(&self, owner: &Owner, saved: &IpamCall) -> Result<()> {
        let ipam = Ipam::of_earlier_call(saved.config.as_bytes(), &owner.attachment(), &self.environment)?;
        ipam.context("the saved config names no IPAM")?.with_arguments(&saved.arguments).del().await
    }

    /// Whether addresses of this owner are still to be given back.
    pub fn is_owed_by(&self, owner: &Owner) -> bool {
        self.debt_of(owner).exists()
    }

    /// Pays one owner's debt, if there is one. That owner's ADD must: paid later, it would free the new addresses.
    pub async fn pay_debt_of(&self, owner: &Owner) -> Result<()> {
        if !self.is_owed_by(owner) {
            return Ok(());
        }
        let lock = Lock::acquire(&Path::new(LOCKS).join(format!("{}.lock", owner.key())), LOCK_PATIENCE).await?;
        let paid = async {
            if let Found::Whole(Debt { owner, ipam }) = record::read(&self.debt_of(owner))? {
                self.replay(&owner, &ipam).await?;
            }
            record::remove(&self.debt_of(owner))
        };
        let paid = paid.await.with_context(|| format!("cannot give back the addresses of {owner}"));
        lock.remove().and(paid)
    }

    /// Pays the debts of one network, or of all. It stops when a store is out of reach.
    pub async fn pay_debts(&self, network: Option<&NetworkName>) -> Result<()> {
        let mut failures = Failures::default();
        for path in record::list(&self.debts(), "json")? {
            let Some(Found::Whole(Debt { owner, .. })) = failures.note(record::read(&path)) else { continue };
            if network.is_none_or(|network| *network == owner.network) {
                let paid = self.pay_debt_of(&owner).await;
                let must_stop = paid.as_ref().is_err_and(|error| Code::of(error) == Code::TRY_LATER);
                failures.note(paid);
                if must_stop {
                    break;
                }
            }
        }
        failures.finish()
    }

    /// Pays what it can of a network's debts, for a call whose own IPAM has just answered. It never fails that call.
    pub async fn pay_debts_in_passing(&self, network: &NetworkName) {
        if let Ok(Err(error)) = timeout(ERRAND_TIME, self.pay_debts(Some(network))).await {
            warn!("{error:#}");
        }
    }
}
