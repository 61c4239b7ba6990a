//! How the agent ends.

use nix::sys::signal::Signal;
use support::operator::Deployment;

#[test]
fn sigterm_and_sigint_end_every_task_and_the_agent_exits_with_0() {
    let deployment = Deployment::installed();
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut agent = deployment.start_agent("");
        agent.wait_until_ready();
        agent.signal(signal);
        assert_eq!(agent.exit_status().code(), Some(0));
        let log = agent.log();
        assert!(
            log.contains("stopping") && !log.contains("stopped without waiting"),
            "{log}"
        );
    }
}
