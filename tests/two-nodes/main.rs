//! Two VMs with kubelets, in two racks of a fabric: a job over Soft-RoCE, and the fabric's faults as an operator sees them.
//!
//! The cluster takes minutes to build, so one test has all of its steps.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod faults;
mod job;
mod machine;
mod monitoring;
mod prometheus;
mod site;

use self::job::Job;
use self::prometheus::Prometheus;
use self::site::Site;

#[test]
fn a_job_runs_on_two_nodes_and_each_fault_of_its_rails_is_named() {
    let site = Site::build();
    let prometheus = Prometheus::start();
    let job = Job::start();
    job::all_reduce_takes_the_rails_that_it_is_given(&site, &job);
    faults::a_healthy_job_has_no_finding(&site);
    monitoring::every_query_of_the_dashboard_has_data(&prometheus);
    monitoring::no_alert_fires(&prometheus);
    faults::growing_error_counters_are_named(&site, &job);
    let before = job.containers();
    faults::a_pulled_cable_is_named(&site, &prometheus);
    faults::a_wrong_leaf_is_named(&site, &prometheus);
    faults::a_small_mtu_is_named(&site, &prometheus);
    assert_eq!(
        job.containers(),
        before,
        "a fault has touched a running pod"
    );
    job.all_reduce("");
}
