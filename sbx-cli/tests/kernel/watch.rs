//! `sbx watch`.

use crate::support::cli::assert_in_both_modes;

#[test]
fn changes_are_reported_at_any_depth_until_the_directory_goes() {
    let script = r#"run 'mkdir -p w/old/deep'
        sbx watch $id $dir/w >seen 2>said & await '[ -s said ]'
        after() { run "cd w; $1"; await "grep -qF '$2' seen"; }
        after 'echo a >old/deep/f' 'modified'
        after 'mkdir -p ../made/x; touch ../made/x/y; mv ../made new' 'new/x/y'
        after 'mv new newer' 'newer/x/y'
        after 'rm newer/x/y' "removed $dir/w/newer/x/y"
        after 'mv newer ../away; touch ../away/x/unseen; mkdir "$(printf "a\033\nb")"' 'nb/'
        echo up | sbx cp -q - $id:$dir/w/up >/dev/null; sbx process ls -q $id
        run 'mv w gone'; wait $!; sed "s|$dir/||" seen"#;
    let expected = r"created w/old/deep/f
modified w/old/deep/f
created w/new/
created w/new/x/
created w/new/x/y
removed w/new/
created w/newer/
created w/newer/x/
created w/newer/x/y
removed w/newer/x/y
removed w/newer/
created w/a\u{1b}\nb/
created w/up
removed w/";
    assert_in_both_modes(script, expected);
}

#[test]
fn a_file_is_watched_across_its_replacement_and_the_watch_ends_with_its_caller() {
    let script = r#"run 'touch f'; sbx watch --json $id $dir/f >seen 2>said & await '[ -s said ]'
        run 'touch other; mv other f; chmod 600 f'; await 'grep -q modified seen'; sed "s|$dir/||" seen
        supervisors() { run 'ps -eo comm' | grep -c sbx-supervisor; }
        with=$(supervisors); kill $!; wait $! || echo $?; [ $(supervisors) = $((with - 1)) ]
        sbx watch $id missing 2>&1 | grep -c 'missing: No such file' || true"#;
    let expected = r#"{"is_dir":false,"kind":"created","path":"f"}
{"is_dir":false,"kind":"modified","path":"f"}
143
1"#;
    assert_in_both_modes(script, expected);
}

#[test]
fn a_reader_that_falls_far_behind_is_told() {
    let script = r#"run 'mkdir w'; mkfifo pipe; sbx watch $id $dir/w >pipe 2>said & exec 3<pipe; await '[ -s said ]'
        run 'cd w; python3 -c "
import os
names = [c * 250 for c in \"ab\"]
for name in names: open(name, \"w\")
for i in range(200000 + int(open(\"/proc/sys/fs/inotify/max_queued_events\").read())): os.utime(names[i % 2])"'
        grep -m1 -o ^overflow <&3; exec 3<&-; run 'touch w/x'; wait $! || echo $?"#;
    assert_in_both_modes(script, "overflow\n141");
}
