//! The `railyard` executable.

fn main() -> std::process::ExitCode {
    railyard::main()
}
