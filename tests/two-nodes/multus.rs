//! The stand-in for Multus as a program, for a VM in which no test runs.

use support::node::{BIN_DIR, multus_stand_in};

fn main() {
    multus_stand_in::start(BIN_DIR);
    loop {
        std::thread::park();
    }
}
