fn main() -> std::process::ExitCode {
    beamsight_cli::main(beamsight::runtimes())
}
