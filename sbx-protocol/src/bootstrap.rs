//! The command of a sandbox job: a script that fetches the server, checks it and becomes it.

use sha2::{Digest, Sha256};

/// Running jobs are known by this text, so any change cuts clients off from them.
const SCRIPT: &str = include_str!("bootstrap.sh");
/// Of the script that `huggingface_hub` 2.9.0 submits.
const STOCK_SCRIPT_SHA256: &str =
    "a4077b0aa830ef96591a9622f72d1aa024ff90806451bed2be648dd757e881c5";

pub fn command() -> Vec<String> {
    ["/bin/sh", "-c", SCRIPT].map(Into::into).into()
}

/// Whether `command` is ours or the stock client's.
pub fn is_known(command: &[String]) -> bool {
    let [shell, flag, script] = command else { return false };
    (shell.as_str(), flag.as_str()) == ("/bin/sh", "-c")
        && (script == SCRIPT || hex::encode(Sha256::digest(script)) == STOCK_SCRIPT_SHA256)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_command_is_known() {
        assert!(is_known(&command()));
        for index in 0..3 {
            let mut changed = command();
            changed[index].push(' ');
            assert!(!is_known(&changed));
        }
        assert!(!is_known(&[command(), vec!["more".into()]].concat()));
    }
}
