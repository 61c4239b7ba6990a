//! `ipam-whereabouts-rs`, also known as `whereabouts`: gives out an address of the right ToR's range.

mod context;
mod verbs;

fn main() {
    cni::run(&verbs::Whereabouts)
}
