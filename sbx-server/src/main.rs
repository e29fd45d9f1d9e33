#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    sbx_server::linux::main()
}
