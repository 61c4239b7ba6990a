//! The table of nodes by rails.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;

use crate::fabric::diagnosis::{Diagnosis, diagnose};
use crate::fabric::report::{NodePort, NodeReport};
use crate::fabric::state::State;
use crate::host::rails::natural_order;
use crate::report::ExitStatus;
use crate::report::finding::FindingsReport;
use crate::report::output::{Output, grid};

#[derive(Serialize)]
struct Fabric<'a> {
    ports: Vec<Row<'a>>,
    #[serde(flatten)]
    findings: FindingsReport,
}

#[derive(Serialize)]
struct Row<'a> {
    node: &'a str,
    rail: &'a str,
    pf: &'a str,
    switch: Option<&'a str>,
    port: Option<&'a str>,
    mtu: u32,
    state: &'static str,
    withheld: bool,
}

impl<'a> Row<'a> {
    fn new(diagnosis: &Diagnosis<'_, 'a>) -> Self {
        let port = diagnosis.port.port;
        Self {
            node: diagnosis.port.node(),
            rail: &port.rail,
            pf: &port.pf,
            switch: port.switch.as_ref().map(|switch| switch.name.as_str()),
            port: port.switch.as_ref().map(|switch| switch.port.as_str()),
            mtu: port.mtu,
            state: diagnosis.state.name(),
            withheld: diagnosis.is_withheld(),
        }
    }

    fn cell(&self) -> String {
        let place = self
            .switch
            .zip(self.port)
            .map_or("unknown".into(), |(switch, port)| {
                format!("{switch} {port}")
            });
        if self.state == State::Ok.name() {
            place
        } else {
            format!("{place} [{}]", self.state)
        }
    }
}

pub fn run(reports: &[NodeReport], chosen: &BTreeSet<&str>, output: Output) -> Result<ExitStatus> {
    let ports = NodePort::all(reports);
    let mut diagnoses = diagnose(&ports);
    diagnoses.retain(|diagnosis| chosen.contains(diagnosis.port.node()));
    // The table marks the ports that are not probed, which on some clusters are all.
    let troubled = diagnoses
        .iter()
        .filter(|diagnosis| diagnosis.state != State::Unprobed);
    let findings = troubled.filter_map(|diagnosis| diagnosis.finding(diagnosis.port.node()));
    let fabric = Fabric {
        ports: diagnoses.iter().map(Row::new).collect(),
        findings: FindingsReport::new(findings.collect()),
    };
    output.print(&fabric, |fabric| {
        format!("{}\n\n{}", table(&fabric.ports), fabric.findings.as_text())
    })?;
    Ok(fabric.findings.exit_status())
}

fn table(rows: &[Row]) -> String {
    let mut rails = Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| row.rail)));
    rails.sort_by_key(|rail| natural_order(rail));
    let line = |node: &[Row]| {
        let cell = |rail: &&str| {
            node.iter()
                .find(|row| row.rail == *rail)
                .map_or("-".into(), Row::cell)
        };
        [node[0].node.to_owned()]
            .into_iter()
            .chain(rails.iter().map(cell))
            .collect()
    };
    let headers = ["NODE"].iter().chain(&rails).map(ToString::to_string);
    grid(
        headers.collect(),
        rows.chunk_by(|one, next| one.node == next.node).map(line),
    )
}
