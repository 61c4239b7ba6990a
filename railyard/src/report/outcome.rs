//! What a command did about each address or VF, or would do.

use std::fmt::{self, Display};

use addresses::lease::{AddressKey, Holder, Lease};
use anyhow::Result;
use serde::Serialize;

use super::ExitStatus;
use super::output::{Output, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Unchanged,
    Freed,
    Excluded,
    /// A VF was given back.
    Restored,
    /// A Lease that had vanished was made again.
    Recreated,
    /// A node's record that had vanished was written again.
    Recorded,
    /// An imported Lease now names its sandbox.
    Identified,
    Imported,
    Exported,
    /// The address will be freed after the grace period.
    Waiting,
    /// An address or VF was left alone, because it is in use or its holder is not proven gone.
    Kept,
    /// Two holders have the address.
    Conflict,
    Failed,
}

impl Action {
    pub fn is_change(self) -> bool {
        !self.is_fault() && ![Self::Unchanged, Self::Waiting].contains(&self)
    }

    pub fn is_fault(self) -> bool {
        [Self::Kept, Self::Conflict, Self::Failed].contains(&self)
    }
}

impl Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Outcome {
    /// An address, a VF's device ID, or an object's name.
    pub subject: String,
    pub space: String,
    pub holder: String,
    pub action: Action,
    pub note: String,
    /// The pod that is to be told, with an event.
    #[serde(skip)]
    pub pod_to_notify: Option<model::Pod>,
}

impl Outcome {
    pub fn new(
        subject: impl Display,
        holder: impl Display,
        action: Action,
        note: impl Display,
    ) -> Self {
        Self {
            subject: subject.to_string(),
            space: String::new(),
            holder: holder.to_string(),
            action,
            note: note.to_string(),
            pod_to_notify: None,
        }
    }

    pub fn at(
        address_key: &AddressKey,
        holder: impl Display,
        action: Action,
        note: impl Display,
    ) -> Self {
        Self {
            space: address_key.space.clone(),
            ..Self::new(address_key.address, holder, action, note)
        }
    }

    pub fn from_lease(lease: &Lease, action: Action, note: impl Display) -> Self {
        Self::at(&lease.address_key, holder_text(&lease.holder), action, note)
    }

    fn name(&self) -> String {
        if self.space.is_empty() {
            self.subject.clone()
        } else {
            format!("{} ({})", self.subject, self.space)
        }
    }
}

impl Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}: {} of {}: {}",
            self.action,
            self.name(),
            self.holder,
            self.note
        )
    }
}

/// Prints the outcomes, and says whether one is a fault.
pub fn report(output: Output, outcomes: &[Outcome], is_dry_run: bool) -> Result<ExitStatus> {
    output.print(&outcomes, |outcomes| {
        text(outcomes.iter(), is_dry_run).unwrap_or("Nothing to do.".into())
    })?;
    Ok(exit_status(outcomes))
}

pub fn exit_status(outcomes: &[Outcome]) -> ExitStatus {
    let faults = outcomes.iter().filter(|outcome| outcome.action.is_fault());
    ExitStatus::from_fault_count(faults.count())
}

/// A table, unless there are no outcomes.
pub fn text<'a>(outcomes: impl Iterator<Item = &'a Outcome>, is_dry_run: bool) -> Option<String> {
    let row = |outcome: &Outcome| {
        let suffix = if is_dry_run && outcome.action.is_change() {
            " (dry run)"
        } else {
            ""
        };
        [
            outcome.name(),
            outcome.holder.clone(),
            format!("{}{suffix}", outcome.action),
            outcome.note.clone(),
        ]
    };
    let rows: Vec<_> = outcomes.map(row).collect();
    (!rows.is_empty()).then(|| table(["SUBJECT", "HOLDER", "ACTION", "NOTE"], rows))
}

/// A holder for a table.
pub fn holder_text(holder: &Holder) -> String {
    match holder {
        Holder::Pod(pod_holder) => pod_holder.to_string(),
        Holder::Device(holder) => match &holder.user {
            Some(user) => user.to_string(),
            None => format!("reserved for {}", holder.device),
        },
        Holder::Excluded { reason } if reason.is_empty() => "excluded".into(),
        Holder::Excluded { reason } => format!("excluded: {reason}"),
        Holder::Unknown(description) => description.clone(),
    }
}
