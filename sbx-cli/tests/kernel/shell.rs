//! `sbx shell`, typed into through tmux.

use crate::support::cli::{THROUGH_CUTS, assert_in_both_modes};

/// A terminal with a shell of the user's own in it. `see` waits for a whole line on its screen.
const TERMINAL: &str = r#"export LANG=C.UTF-8
    t() { tmux -S tmux.sock "$@"; }
    t new -d -x 100 -y 30 "env PS1='own$ ' id=$id bash --norc" >/dev/null 2>&1
    say() { t send -l -- "$1"; t send Enter; }
    see() { await "t capture-pane -pJ -S -5000 | grep -qxE -- '$1 *'" || { t capture-pane -p >&2; return 1; }; }
    last() { await "t capture-pane -pJ | grep . | tail -1 | grep -qE -- '$1'" || { t capture-pane -p >&2; return 1; }; }
    open() { say clear; say "sbx shell $id -w $dir -e PS1=in$ -- bash --norc; echo left \$?"; last '^in\$'; }
    modes() { stty -g -F "$(t display -p '#{pane_tty}')"; }
    running() { await "run 'ps -eo stat,args' | grep -qE '^S.*\+ +$1\$'"; }"#;

#[test]
fn it_has_a_size_job_control_and_ctrl_c() {
    let script = format!(
        r#"{TERMINAL}
        open
        say 'stty size; test -t 0 -a -t 1 -a -t 2 && echo a-$((1+1)) >/dev/tty'; see '30 100'; see a-2
        t resize-window -x 120 -y 40; await 'say "stty size"; t capture-pane -p | grep -qx "40 120"'
        say 'sleep 301'; running 'sleep 301'; t send C-z; see '.*Stopped +sleep 301'
        say fg; running 'sleep 301'; t send C-c; say 'echo b-$?'; see b-130
        say 'cat >typed'; running cat; t send -l '雪é'; t send BSpace Enter C-d; await "run 'test -s typed'"; run 'cat typed'
        say 'seq 1500; exit 7'; see 'left 7'; t capture-pane -p -S -5000 | grep -xE '[0-9]+' | tail -1500 | cmp - <(seq 1500)
        say 'sbx shell $id; echo plain $?'; running bash; say 'echo c-${{BASH_VERSION:+bash}}'; see c-bash; t send C-d; see 'plain 0'
        echo 'echo piped; exit 4' | sbx shell $id || echo $?
        t kill-server"#
    );
    assert_in_both_modes(&script, "雪\npiped\n4");
}

#[test]
fn the_terminal_is_restored_however_it_ends() {
    let script = format!(
        r#"{TERMINAL}
        say 'cat >out'; await '[ -e out ]'; usual=$(modes); t send C-c
        client() {{ pgrep -f "^sbx shell $id"; }}
        ends() {{ see "left $1"; rm out; say 'cat >out'; await '[ -e out ]'; [ "$(modes)" = $usual ]; t send C-c; last 'own\$ *$'; }}
        gone() {{ await '! sbx process ls $id | grep -q running'; }}
        say 'sbx shell $id -- missing; echo left $?'; ends 127
        open; [ "$(modes)" != $usual ]; say 'printf "\e[?1049h\e[?25l"; echo full-$((1+1))'; see full-2
        kill -TERM $(client); ends 143; gone; t display -p '#{{alternate_on}} #{{cursor_flag}}'
        open; kill -USR1 $(client); ends 138; gone
        open; t send Enter; t send -l '~.'; ends 129; gone
        open; say 'kill -9 $$'; ends 137
        open; sbx kill -q $id >/dev/null; ends '(125|137)'
        t kill-server"#
    );
    assert_in_both_modes(&script, "0 1");
}

#[test]
fn an_open_shell_and_its_job_survive_a_pause() {
    let script = format!(
        r#"{TERMINAL}
        open; say 'kept=$((6*7)); tr a b'; running 'tr a b'
        sbx pause -q $id >/dev/null; say a-1; sleep 0.3; t capture-pane -p | grep -c b-1 || true
        sbx resume -q $id >/dev/null; see b-1; say a-2; see b-2
        t send C-d; say 'echo $kept; jobs | wc -l; exit 3'; see 42; see 0; see 'left 3'
        t kill-server"#
    );
    assert_in_both_modes(&script, "0");
}

#[test]
fn no_output_is_lost_at_the_exit_or_at_a_cut() {
    let script = format!(
        r#"cat >drive.py <<'END'
import os, pty, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("sbx", ["sbx", "shell", *sys.argv[1:]])
try:
    while piece := os.read(terminal, 65536):
        sys.stdout.buffer.write(piece)
except OSError:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
END
        seq 200000 | sed 's/$/\r/' >lines
        python3 drive.py $id -- seq 200000 | cmp - lines
        for _ in $(seq 30); do python3 drive.py $id -- echo quick; done | grep -c quick
        most=50000; {THROUGH_CUTS}
        python3 drive.py $id -- seq 200000 | cmp - lines; [ $(cuts) -gt 20 ]"#
    );
    assert_in_both_modes(&script, "30");
}
