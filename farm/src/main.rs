fn main() -> std::process::ExitCode {
    rollfarm::cli::main()
}
