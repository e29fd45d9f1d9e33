//! The user's own terminal, while a sandbox has it.

use std::io::{self, Write};

use rustix::termios::{self, OptionalActions, Termios};
use sbx_client::TerminalSize;

/// Undoes what a full-screen program sets: colours, a hidden cursor, the keypad, reports of the
/// mouse and of pastes, and the other screen.
const RESET: &str = "\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000;1002;1003;1006;2004l\x1b[?1047l\r\n";

pub fn size() -> io::Result<TerminalSize> {
    let size = termios::tcgetwinsize(io::stdin())?;
    // A terminal that nobody has sized says 0.
    let or = |side, usual| if side == 0 { usual } else { side };
    Ok(TerminalSize { rows: or(size.ws_row, 24), cols: or(size.ws_col, 80) })
}

/// While it lives, every key goes to the sandbox, Ctrl-C and Ctrl-Z too.
pub struct Raw {
    before: Termios,
    pub was_left_tidy: bool,
}

fn set(modes: &Termios) -> io::Result<()> {
    Ok(termios::tcsetattr(io::stdin(), OptionalActions::Now, modes)?)
}

impl Raw {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        // In the shipped build, a panic drops nothing.
        let (modes, report) = (before.clone(), std::panic::take_hook());
        std::panic::set_hook(Box::new(move |panic| {
            let _ = set(&modes);
            report(panic);
        }));
        let mut raw = before.clone();
        raw.make_raw();
        set(&raw).map(|()| Self { before, was_left_tidy: true })
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = set(&self.before);
        if !self.was_left_tidy && termios::isatty(io::stdout()) {
            let _ = io::stdout().write_all(RESET.as_bytes());
        }
    }
}

/// As in ssh: `~.` at the start of a line hangs up, and `~~` there is one `~`.
#[derive(Default, Clone, Copy)]
pub enum Escape {
    #[default]
    AtLineStart,
    AfterTilde,
    InLine,
}

impl Escape {
    /// `None` to hang up.
    pub fn filter(&mut self, keys: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::with_capacity(keys.len() + 1);
        for &key in keys {
            match (*self, key) {
                (Self::AtLineStart, b'~') => {
                    *self = Self::AfterTilde;
                    continue;
                }
                (Self::AfterTilde, b'.') => return None,
                (Self::AfterTilde, key) if key != b'~' => passed.push(b'~'),
                _ => {}
            }
            passed.push(key);
            *self = if key == b'\r' { Self::AtLineStart } else { Self::InLine };
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_at_the_start_of_a_line_hang_up() {
        let typed = |keys: &str| {
            let mut escape = Escape::default();
            let passed: Option<Vec<_>> = keys.bytes().map(|key| escape.filter(&[key])).collect();
            passed.map(|passed| String::from_utf8(passed.concat()).unwrap())
        };
        assert_eq!(typed("~/x a~.\r~~.\r").as_deref(), Some("~/x a~.\r~.\r"));
        assert_eq!([typed("~."), typed("ls\r~.")], [None, None]);
    }
}
