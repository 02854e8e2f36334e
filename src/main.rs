fn main() -> std::process::ExitCode {
    gpushare_agent::main()
}
