//! The same work over the wire, for the shipped server and for any other, in alternating rounds.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod floors;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use sbx_perf::work::{self, MIB, TRUE};
use sbx_perf::{Connection, Mode, Target, in_turns, shipped, show, time};

use crate::floors::Contender;

/// Rounds, and operations in each.
type Effort = (usize, usize);
const QUICK: Effort = (20, 50);
const SLOW: Effort = (15, 1);

/// Ours, and the other one's.
type Pair = [Target; 2];

struct Table {
    /// Only rows whose name has one of these, if there are any.
    wanted: Vec<String>,
}

impl Table {
    fn wants(&self, name: &str) -> bool {
        self.wanted.is_empty() || self.wanted.iter().any(|part| name.contains(part))
    }

    fn row(
        &self,
        name: &str,
        (rounds, each): Effort,
        pair: &Pair,
        floor: Option<Contender<'_>>,
        work: impl Fn(&Target) -> Duration,
    ) {
        if !self.wants(name) {
            return;
        }
        let work = &work;
        let servers = pair.iter().map(|target| Box::new(move || work(target)) as Contender<'_>);
        let times = in_turns(rounds, each, &mut servers.chain(floor).collect::<Vec<_>>());
        let [ours, other] = [0, 1].map(|index| show(times[index].median()));
        let floor = times.get(2).map(|floor| show(floor.median())).unwrap_or_default();
        let ratio = times[1].against(&times[0]);
        println!("| {name:<46} | {ours:>8} | {other:>8} | {ratio:>6.2}x | {floor:>8} |");
    }
}

fn lifecycle(table: &Table, hosts: &Pair) {
    let sustained = |host: &Target| work::lifecycles(host, 1000);
    table.row("1000 lifecycles on 8 connections", (5, 1), hosts, None, sustained);
    let effort = (10, 30);
    table.row(
        "Create and first exec",
        effort,
        hosts,
        Some(floors::spawn()),
        work::create_and_first_exec,
    );
    let rested = |host: &Target| {
        std::thread::sleep(Duration::from_millis(10));
        work::create_and_first_exec(host)
    };
    let floor = || {
        std::thread::sleep(Duration::from_millis(10));
        time(work::bare_spawn)
    };
    table.row("Create and first exec, 10 ms apart", effort, hosts, Some(Box::new(floor)), rested);
    table.row("Delete, idle", effort, hosts, Some(floors::round_trip()), work::delete_idle);
    table.row("Delete, busy", effort, hosts, None, work::delete_busy);
}

fn exec(table: &Table, name: &str, sandboxes: &Pair) {
    table.row(name, QUICK, sandboxes, Some(floors::spawn()), |sandbox| time(|| sandbox.exec(TRUE)));
}

/// `dir` is that of our dedicated sandbox, whose files the floors use.
fn in_a_sandbox(table: &Table, mode: Mode, sandboxes: &Pair, dir: &Path) {
    let full = |name: &str| format!("{name}, {}", mode.name());
    let row = |name: &str, effort, floor, work: &dyn Fn(&Target)| {
        table.row(&full(name), effort, sandboxes, Some(floor), |sandbox| time(|| work(sandbox)));
    };
    exec(table, &full("Exec"), sandboxes);
    for (text, script) in work::TEXTS {
        let name = format!("64 MiB of {text} on stdout");
        // The floor of the pooled row reads the dedicated sandbox's file.
        if table.wants(&full(&name)) || table.wants(&format!("{name}, pooled")) {
            sandboxes.iter().for_each(|sandbox| sandbox.sh(script));
        }
        let request = format!(r#"{{"cmd":["cat","{text}"]}}"#);
        row(&name, SLOW, floors::stdout(&dir.join(text)), &|sandbox| {
            sandbox.exec(&request);
        });
    }
    sandboxes.iter().for_each(|sandbox| sandbox.sh(work::MAKE_300_FILES));
    row("List 300 files", QUICK, floors::list(&dir.join("d")), &|sandbox| {
        assert!(sandbox.get("/files/list?path=d") > 300 * 80);
    });
    for (size, bytes, effort) in [("4 KiB", 4 << 10, QUICK), ("64 MiB", 64 * MIB, SLOW)] {
        let content = vec![b'x'; bytes];
        let write = |sandbox: &Target| drop(sandbox.send("PUT", "/files/write?path=f", &content));
        row(&format!("Write {size}"), effort, floors::write(&dir.join("g"), bytes), &write);
        sandboxes.iter().for_each(write);
        row(&format!("Read {size}"), effort, floors::read(&dir.join("f"), bytes), &|sandbox| {
            assert_eq!(sandbox.get("/files/read?path=f"), bytes as u64);
        });
    }
}

/// Each on a new connection, as the reference server routes a connection only once.
fn proxied(table: &Table, sandboxes: [(Mode, &Pair); 2]) {
    let ports = sandboxes.map(|(_, pair)| pair.each_ref().map(work::serve_web));
    let ask = |sandbox: &Target| {
        sandbox.on_a_new_connection().get(&format!("/proxy/{}/", work::web_port(sandbox)))
    };
    for (mode, pair) in sandboxes {
        let direct = || time(|| Connection::to(ports[0][0]).unwrap().ask("GET / HTTP/1.1", &[], 1));
        let name = format!("Proxied request, {}", mode.name());
        table.row(&name, QUICK, pair, Some(Box::new(direct)), |sandbox| time(|| ask(sandbox)));
        let name = format!("1000 proxied requests, 8 at once, {}", mode.name());
        let directly = || work::sustained(1000, |_| _ = direct());
        table.row(&name, (9, 1), pair, Some(Box::new(directly)), |sandbox| {
            work::sustained(1000, |_| _ = ask(sandbox))
        });
    }
}

fn main() -> ExitCode {
    let mut args = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let Some(other) = args.next().map(PathBuf::from).filter(|path| path.is_file()) else {
        eprintln!("usage: just compare PATH [ROW...], where PATH is a server's binary");
        return ExitCode::FAILURE;
    };
    let (table, programs) = (Table { wanted: args.collect() }, [shipped("sbx-server"), other]);
    let launch = |mode| programs.each_ref().map(|program| Target::launch(program, mode));
    println!(
        "| {:<46} |     Ours |    Other |   Ratio |    Floor |\n|---|---|---|---|---|",
        "Median"
    );

    let empty = launch(Mode::Pooled);
    exec(&table, "Exec, pooled, on an empty host", &empty.each_ref().map(Target::create));
    drop(empty);
    let hosts = programs.each_ref().map(|program| Target::busy_host(program, 50));
    lifecycle(&table, &hosts);
    let (dedicated, pooled) = (launch(Mode::Dedicated), hosts.each_ref().map(Target::create));
    let sandboxes = [(Mode::Dedicated, &dedicated), (Mode::Pooled, &pooled)];
    for (mode, pair) in sandboxes {
        in_a_sandbox(&table, mode, pair, &dedicated[0].server.state().join("work"));
    }
    proxied(&table, sandboxes);
    ExitCode::SUCCESS
}
