//! The executable that pods get as `/usr/local/bin/railyard`, which has only `railyard env`.

fn main() -> std::process::ExitCode {
    railyard::main_in_pod()
}
