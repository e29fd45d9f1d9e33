//! What a local job can and cannot reach of the machine.

use crate::support::cli::{NOBODY, User, online};

/// Runs `script` as `uid` on a machine whose `/opt` holds things to steal, the home among them.
fn on_a_machine_with_secrets(uid: u32, script: &str) -> String {
    let root = User::root();
    let inner = format!(
        r#"mount -t tmpfs -o mode=755 none /opt; cd /opt
        echo public >public; echo private >private; chmod 600 private
        mkdir home; echo mine >home/file; chown -R {uid} home
        python3 -c 'import socket, time; s = socket.socket(1); s.bind("socket"); s.listen(); time.sleep(300)' &
        until [ -S socket ]; do sleep 0.02; done; chmod 777 socket
        HOME=/opt/home setpriv --reuid {uid} --regid {uid} --clear-groups bash -eu "$HOME/script""#
    );
    std::fs::write(root.path("inner"), inner).unwrap();
    std::fs::write(root.path("script"), script).unwrap();
    root.sh("unshare --mount --pid --fork --mount-proc bash -eu inner")
}

#[test]
fn a_job_reads_only_what_is_public_and_sees_no_home() {
    let script = r#"connect="import socket; socket.socket(1).connect('/opt/socket')"
        python3 -c "$connect"; cat ~/file
        sbx run -- sh -c 'cat /opt/public /opt/private 2>&1; find /opt/home /root /home /tmp /run -mindepth 1'
        sbx run -- python3 -c "$connect" 2>&1 | tail -1"#;
    for uid in [0, NOBODY] {
        let expected = "mine\npublic\ncat: /opt/private: Permission denied\nConnectionRefusedError: [Errno 111] Connection refused";
        assert_eq!(on_a_machine_with_secrets(uid, script), expected);
    }
}

#[test]
fn a_job_changes_nothing_on_the_machine() {
    let script = "sbx run -- sh -ec 'rm -f /opt/public; touch /opt/new /etc/sbx-test /usr/local/bin/sbx-test /sbx-test; echo done'
        cat /opt/public; ls /opt/new /etc/sbx-test /usr/local/bin/sbx-test /sbx-test 2>/dev/null || true
        sbx run -- cat /opt/public";
    for uid in [0, NOBODY] {
        assert_eq!(on_a_machine_with_secrets(uid, script), "done\npublic\npublic");
    }
}

#[test]
fn a_job_has_only_the_privileges_of_an_hf_job() {
    let user = User::root();
    user.sh("unshare --user true; unshare --net true; python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)'");
    let refusals = user.sh(
        r#"id=$(sbx create -q)
        for action in 'unshare --user true' 'unshare --net true' 'mount -t tmpfs none /tmp' 'ip link set lo down' \
            'hostname other' 'dmesg' 'python3 -c __import__("socket").socket(17,3)'; do
            sbx exec $id -- $action >/dev/null 2>&1 && echo "allowed: $action" || echo -n "$? "
        done"#,
    );
    assert_eq!(refusals, "1 1 32 2 1 1 1");
    assert_eq!(
        user.sh("sbx run -- awk '{ print $1, $2 != 0, $3 }' /proc/self/uid_map"),
        "0 1 65536"
    );
}

#[test]
fn a_job_reaches_the_outside_but_not_the_machines_loopback() {
    let script = r#"for run in "sbx run" "sbx run --pool $(sbx pool create -q)"; do
            $run -- curl -sS 192.0.2.1:8080 example.test:8080
            for target in 127.0.0.1:8080 192.0.2.2:8080 '--interface eth0 127.0.0.1:8080' '--interface eth0 0.0.0.0:8080'; do
                $run -- curl -s --max-time 2 $target || true
            done
        done
        sbx local stop -q; pgrep pasta || true"#;
    assert_eq!(online(script), "outside\noutside\noutside\noutside\ntrue");
}

#[test]
fn without_pasta_a_job_has_no_network_and_sbx_says_so() {
    let said = online("PATH=$HOME/bin sbx run -- curl -s 192.0.2.1:8080 || echo $?");
    assert_eq!(
        said,
        "sbx: the sandbox has no network: `pasta` is not installed (Debian: passt)\n7"
    );
}

#[test]
fn packets_forced_out_of_a_job_do_not_reach_the_machines_loopback() {
    // The wait lets the job's IPv6 address settle; the request shows that pasta has caught up.
    let script = "python3 stray.py listen & until [ -e listening ]; do sleep 0.02; done
        sbx run -- sh -c 'sleep 2.5; python3 - send; curl -s 192.0.2.1:8080' <stray.py
        printf machine >/dev/udp/127.0.0.1/9999; printf end >/dev/udp/127.0.0.1/9999; wait";
    assert_eq!(online(script), "outside\nmachine");
}
