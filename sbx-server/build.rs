//! Compiles `sbx-preload`, which the server carries inside itself.

use std::env::var;
use std::error::Error;
use std::process::Command;

const SOURCE: &str = "../sbx-preload/src";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.arg(format!("{SOURCE}/lib.rs")).args([
        "--crate-name=sbx_preload",
        "--crate-type=cdylib",
        "--edition=2024",
    ]);
    rustc.args([
        "--cfg=sbx_preloaded",
        "--target",
        &var("TARGET")?,
        "-o",
        &(var("OUT_DIR")? + "/preload.so"),
    ]);
    rustc.args([
        "-Copt-level=s",
        "-Clto",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "-Ctarget-feature=-crt-static",
    ]);
    // Each segment and each early binding costs every program of every sandbox.
    // lld would keep the headers in a segment of their own.
    rustc.args(["-Crelro-level=off", "-Clink-args=-nostdlib -fuse-ld=bfd -Wl,-z,noseparate-code"]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.status()?.success().then_some(()).ok_or_else(|| "cannot compile sbx-preload".into())
}
