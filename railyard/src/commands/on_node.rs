//! `railyard on-node`: one node's part of `fabric test` and of `doctor job/NAME`.

use std::io;
use std::thread;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;

use crate::doctor::job;
use crate::fabric::all_pairs::PortTest;
use crate::host::node;
use crate::report::ExitStatus;
use crate::report::output::Output;

/// Answer one line of JSON from another railyard command
#[derive(Debug, clap::Args)]
#[command(
    hide = true,
    after_help = "Examples:\n  echo '{\"pods\": [\"POD_UID\"]}' | railyard on-node"
)]
pub struct Command {
    #[command(flatten)]
    node: node::Options,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Question {
    Probe(Vec<PortTest>),
    /// Holds the pods' UIDs.
    Pods(Vec<String>),
}

impl Command {
    pub fn run(self) -> Result<ExitStatus> {
        let line = io::stdin().lines().next().context("stdin is empty")??;
        match serde_json::from_str(&line).context("the question is of another release")? {
            Question::Pods(uids) => answer(&job::observe(&self.node, &uids)?),
            Question::Probe(tests) => thread::scope(|scope| {
                let running = Vec::from_iter(tests.iter().map(|test| scope.spawn(|| test.run())));
                let ended = running
                    .into_iter()
                    .map(|test| test.join().map_err(|_| anyhow!("a test panicked"))?);
                answer(&ended.collect::<Result<Vec<_>>>()?)
            }),
        }
    }
}

fn answer(answer: &impl serde::Serialize) -> Result<ExitStatus> {
    Output::Json.print(answer, |_| String::new())?;
    Ok(ExitStatus::Fine)
}
