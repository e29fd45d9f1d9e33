//! Every operation, dedicated beside pooled: over the wire, through the library and by the command.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod bench;
mod cli;
mod commands;
mod files;
mod library;
mod lifecycle;
mod network;

use sbx_perf::{Local, Mode, Target, shipped};

use crate::bench::Bench;

fn main() {
    let (mut bench, server) = (Bench::from_args(), shipped("sbx-server"));
    bench.section = "Wire";
    let host = Target::busy_host(&server, 50);
    lifecycle::beginning_and_end(&mut bench, &server, &host);
    let sandboxes = [Target::launch(&server, Mode::Dedicated), host.create()];
    commands::bench(&mut bench, &sandboxes);
    files::bench(&mut bench, &sandboxes);
    network::bench(&mut bench, &sandboxes, &host);
    lifecycle::executions(&mut bench, &sandboxes, &host);
    drop((sandboxes, host));

    bench.section = "Library";
    library::bench(&mut bench, &Local::start(&[]));
    bench.section = "Command";
    cli::bench(&mut bench, &Local::start(&[]));
    bench.finish();
}
