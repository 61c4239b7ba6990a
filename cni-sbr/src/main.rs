//! The executable. The plugin is a library so that `railyard check` can use its parser.

fn main() {
    cni::run(&cni_sbr::Sbr)
}
