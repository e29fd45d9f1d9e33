//! `sbx cp` of directories.

use crate::support::cli::{THROUGH_CUTS, User, assert_in_both_modes};

/// `describe` prints all that a copy must keep.
const TREE: &str = r#"mkdir -p tree/{empty,sealed,a/b/c}; cd tree
    head -c 3000000 /dev/urandom >a/b/c/big; : >nothing; echo x >run; echo s >sealed/file; echo l >"a/$(printf 'n%.0s' {1..200})"
    for name in 雪.txt 'a b+c%20#?&' -n $'new\nline' $'\xff'; do echo "$name" >"./$name"; done
    ln run a/twin; ln -s ../run a/link; ln -s /etc/passwd absolute; ln -s 'no//where/.' dangling; ln -s "$(printf 'x/%.0s' {1..200})" long
    chmod 750 run; chmod 666 nothing; chmod 400 sealed/file; touch -d @1000000000 run a; chmod 500 sealed; chmod 710 .; cd ..
    script='find . -printf "%p %y %m %n %l %Ts\n" | sort; find . -type f -exec cksum {} + | sort'
    describe() { (cd "$1"; eval "$script"); }"#;

#[test]
fn a_tree_goes_both_ways_with_its_modes_links_and_names() {
    let script = format!(
        r#"{TREE}
        sbx cp -q tree $id:$dir/copy >/dev/null; run "cd copy; $script" | cmp - <(describe tree)
        run 'find copy ! -uid $(id -u)'
        sbx cp -q $id:$dir/copy back >/dev/null; describe back | cmp - <(describe tree)
        sbx cp $id:$dir/copy - | tar -t | grep -c run
        most=200000; {THROUGH_CUTS}
        sbx cp -q tree $id:$dir/second >/dev/null; sbx cp -q $id:$dir/second again >/dev/null
        describe again | cmp - <(describe tree); [ $(cuts) -gt 20 ]"#
    );
    assert_in_both_modes(&script, "1");
}

#[test]
fn the_destination_is_named_as_cp_would_name_it() {
    let script = r#"mkdir -p src out; echo new >src/f; chmod 700 out; mkfifo src/fifo; cp() { sbx cp -q "$@" >/dev/null; }
        cp src $id:$dir/a 2>&1; rm src/fifo; cp src $id:$dir/a; cp src/. $id:$dir/b/; cp src/ $id:$dir/c/
        run 'find a b c -type f | sort; echo kept >b/g; mkfifo b/p'; echo newer >src/f; cp src/. $id:$dir/b
        cp $id:$dir/b out 2>&1 | grep -c 'left out.*/b/p'; cp $id:$dir/b/. out 2>/dev/null; head -q out/{b/,}{f,g}; stat -c %a out
        cp $id:$dir/missing gone 2>/dev/null || ls"#;
    let expected = "sbx: left out src/fifo, which is no file, directory or link
a/f\na/src/f\nb/f\nc/src/f\n1\nnewer\nkept\nnewer\nkept\n700\nbin\ncutter.py\nout\nsrc";
    assert_in_both_modes(script, expected);
}

#[test]
fn links_from_a_sandbox_lead_no_later_copy_outside() {
    let script = r#"mkdir out outside; echo mine >outside/f
        run "mkdir -p first second/d d; ln -s $PWD/outside first/d; ln -s $PWD/outside/f first/f; echo evil | tee second/d/f d/f >f; chmod 4755 second/d/f"
        sbx cp -q $id:$dir/first/. out
        for source in second/. d f; do sbx cp $id:$dir/$source out 2>&1 | grep -c symlink || true; done
        cat outside/*; sbx cp -q $id:$dir/second clean; stat -c %a clean/d/f"#;
    assert_in_both_modes(script, "out\n1\n1\n1\nmine\nclean\n755");
}

#[test]
fn a_pool_keeps_a_copy_inside_the_home_and_its_quota() {
    let user = User::root();
    let id = user.sh("sbx create -q --pool $(sbx pool create -q) --max-disk-mb 8 --max-procs 1");
    user.sh(&format!("mkdir d; head -c 3M /dev/zero >d/f; sbx exec {id} -- ln -s /etc out; sbx spawn {id} -- sleep 300"));
    user.assert_fails(&format!("sbx cp {id}:out/. got"), 1, "symlink");
    user.assert_fails(&format!("sbx cp d {id}:out/new"), 1, "symlink");
    user.sh(&format!("sbx cp d {id}:/../one; sbx cp d/. {id}:one; sbx cp d {id}:two"));
    user.assert_fails(&format!("sbx cp d {id}:three"), 1, "max_disk_mb");
    user.assert_fails(&format!("sbx cp d/f {id}:three"), 1, "max_disk_mb");
    assert_eq!(
        user.sh(&format!("sbx cp {id}: all >/dev/null; find all -type f | sort")),
        "all/one/f\nall/two/f"
    );
    assert_eq!(
        user.sh(&format!("sbx process ls {id} | tail -n+2 | grep -o 'running.*'")),
        "running  sleep 300"
    );
}

#[test]
fn a_terminal_shows_a_bar_and_an_interrupt_leaves_no_half_file() {
    let script = r#"run 'mkdir d; truncate -s 7G d/huge'; mkdir -p out/d; echo old >out/d/huge
        TERM=xterm script -qec "stty cols 80; exec sbx cp $id:$dir/d out" screen >/dev/null &
        await 'grep -qs "/7.00 GiB" screen && compgen -G "out/d/.sbx*" >/dev/null'; pkill -TERM -f "^sbx cp $id"
        wait $! || echo $?; ls -A out/d; cat out/d/huge"#;
    assert_in_both_modes(script, "143\nhuge\nold");
}
