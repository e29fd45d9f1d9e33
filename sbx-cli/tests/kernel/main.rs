//! The shipped `sbx` on the real kernel. Every server runs in a local job, so in namespaces of its
//! own. These tests need root: run them with `just test`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[macro_use]
mod support;

mod backend;
mod capabilities;
mod cli;
mod commands;
mod confinement;
mod directories;
mod files;
mod forward;
mod host;
mod library;
mod lifecycle;
mod limits;
mod local_jobs;
mod moves;
mod network;
mod pause;
mod pools;
mod proxy;
mod refusals;
mod shell;
mod snapshots;
mod streams;
mod tools;
mod users;
mod watch;
mod wire_format;
