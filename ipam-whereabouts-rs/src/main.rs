//! The executable `ipam-whereabouts-rs`.

fn main() {
    cni::run(&ipam_whereabouts_rs::Whereabouts)
}
