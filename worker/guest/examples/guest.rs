//! The guest's `main`. The worker's build script compiles it statically and embeds it.

fn main() -> std::process::ExitCode {
    rollfarm_guest::main()
}
