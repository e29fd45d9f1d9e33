//! The flags that describe a command to run.

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use clap::Args;
use sbx_client::{Command, Env};

use crate::values::{env_file, merge, time_limit, variable};

#[derive(Args, Clone, Default)]
pub struct Variables {
    /// Set a variable; NAME alone takes your own value
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Set the variables of this .env file
    #[arg(long, value_name = "FILE", value_parser = env_file)]
    env_file: Vec<Env>,
}

impl From<Variables> for Env {
    fn from(args: Variables) -> Self {
        merge(args.env_file, args.env)
    }
}

#[derive(Args)]
pub struct Foreground {
    /// Leave stdin unread, as in a `while read` loop
    #[arg(short, long)]
    pub no_stdin: bool,
    #[command(flatten)]
    pub command: CommandArgs,
}

#[derive(Args, Clone)]
pub struct Setting {
    /// The directory to run in
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    #[command(flatten)]
    env: Variables,
    /// Run as this user or uid; not in a pool [default: root]
    #[arg(short, long)]
    user: Option<String>,
}

impl Setting {
    pub fn apply(self, command: Command) -> Command {
        let command =
            Env::from(self.env).into_iter().fold(command, |command, (k, v)| command.env(k, v));
        let command = self.workdir.into_iter().fold(command, Command::cwd);
        self.user.into_iter().fold(command, Command::user)
    }
}

#[derive(Args, Clone)]
pub struct CommandArgs {
    #[command(flatten)]
    setting: Setting,
    /// Kill the command and its descendants after this long (90, 90s, 10m, 2h)
    #[arg(long, value_name = "TIME", value_parser = time_limit)]
    timeout: Option<Duration>,
    /// The program and its arguments. No shell sees them
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
}

impl CommandArgs {
    /// With `argument` in place of each word that is exactly `{}`, or else at the end.
    pub fn with_argument(&self, argument: &OsStr) -> Command {
        let mut args = self.clone();
        if !args.argv.iter().any(|word| word == "{}") {
            args.argv.push("{}".into());
        }
        args.argv.iter_mut().filter(|word| *word == "{}").for_each(|word| *word = argument.into());
        args.into()
    }
}

impl From<CommandArgs> for Command {
    fn from(args: CommandArgs) -> Self {
        args.timeout.into_iter().fold(args.setting.apply(Self::new(args.argv)), Self::timeout)
    }
}
