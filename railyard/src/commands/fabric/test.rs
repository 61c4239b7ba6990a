//! `railyard fabric test`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use kube::Client;
use serde_json::json;

use crate::cluster::agents::{self, Agents};
use crate::fabric::all_pairs::{self, Failures, PortTest, Tested};
use crate::fabric::diagnosis::{Diagnosis, diagnose};
use crate::fabric::report::{NodePort, NodeReport};
use crate::fabric::state::State;
use crate::report::finding::{Topic, conclude};
use crate::report::group_by;
use crate::report::output::Output;
use crate::report::{ExitStatus, progress};

type Networks<'p, 'a> = BTreeMap<&'a str, Vec<&'p NodePort<'a>>>;

pub async fn run(
    client: &Client,
    reports: &[NodeReport],
    chosen: &BTreeSet<&str>,
    output: Output,
) -> Result<ExitStatus> {
    let (agents, ports) = (Agents::find(client).await?, NodePort::all(reports));
    let networks = group_by(&ports, NodePort::network);
    let nodes = ports
        .chunk_by(|one, next| one.node() == next.node())
        .filter(|own| chosen.contains(own[0].node()));
    let bar = progress("testing nodes".into(), Some(chosen.len().try_into()?));
    let mut answers = stream::iter(nodes)
        .map(async |own| (own, test_node(&agents, own, &networks).await))
        .buffered(agents::AT_ONCE);
    let (mut tested, mut absent, mut findings) = (Vec::new(), Vec::new(), Vec::new());
    while let Some((own, answer)) = answers.next().await {
        bar.inc(1);
        let node = own[0].node();
        let Ok(answer) = answer
            .map_err(|error| findings.push(Topic::new(node, "agent").fault(error, agents::REMEDY)))
        else {
            absent.push(node);
            continue;
        };
        for port in own
            .iter()
            .filter(|port| answer.iter().all(|test| test.port.id != port.id))
        {
            let (topic, message) = (
                Topic::new(node, State::Unprobed.name()),
                format!("{} has no peer", port.describe()),
            );
            findings.push(topic.warning(
                message,
                "give it an address or a ToR that another node's port shares",
            ));
        }
        tested.extend(answer);
    }
    drop(bar);
    findings.extend(all_pairs::findings(&tested, &ports, &absent));
    // A probe is only as large as both ends take, and a wrong leaf may carry it all the same.
    let is_missed = |diagnosis: &Diagnosis| {
        let passes = diagnosis.port.port.reaches_a_peer() && chosen.contains(diagnosis.port.node());
        passes
            && matches!(
                diagnosis.state,
                State::Miscabled | State::OtherLeaf | State::SmallMtu
            )
    };
    findings.extend(
        diagnose(&ports)
            .into_iter()
            .filter(is_missed)
            .filter_map(|diagnosis| diagnosis.finding(diagnosis.port.node())),
    );
    let pairs: usize = tested.iter().map(|test| test.pairs).sum();
    let passed = pairs - tested.iter().map(|test| test.failures.len()).sum::<usize>();
    let (topic, summary) = (
        Topic::new("fabric", "pairs"),
        format!("{passed} of {pairs} pairs of ports pass full-size packets"),
    );
    findings.push(match passed {
        _ if pairs == 0 => topic.fault("no pair of ports was tested", "see the findings above"),
        _ if passed < pairs => topic.fault(summary, "see the findings above"),
        _ => topic.ok(summary),
    });
    conclude(findings, output)
}

/// A node's peers are worked out only at its turn, since all pairs of a large cluster do not fit in memory.
async fn test_node<'p, 'a>(
    agents: &Agents,
    own: &'p [NodePort<'a>],
    networks: &Networks<'p, 'a>,
) -> Result<Vec<Tested<'p, 'a>>> {
    let plan =
        |port: &'p NodePort<'a>| Some((port, PortTest::new(port, &networks[port.network()?])?));
    let (ports, tests): (Vec<_>, Vec<_>) = own.iter().filter_map(plan).unzip();
    let Some(work) = tests.iter().map(PortTest::longest_time).max() else {
        return Ok(Vec::new());
    };
    let answers: Vec<Failures> = agents
        .ask(own[0].node(), &json!({"probe": tests}), work)
        .await?;
    ensure!(
        answers.len() == tests.len(),
        "the agent has not answered for every port"
    );
    let results = ports.into_iter().zip(tests).zip(answers);
    Ok(Vec::from_iter(results.map(|((port, test), failures)| {
        Tested {
            port,
            pairs: test.pairs().max(failures.len()),
            failures,
        }
    })))
}
