//! Running as another user.

use crate::support::cli::User;

#[test]
fn a_dedicated_sandbox_runs_a_command_as_one_of_its_users() {
    let user = User::root();
    let id = user.sh("sbx create -q");
    user.sh(&format!(
        "sbx exec {id} -- sh -c 'useradd -m ann && groupadd crew && usermod -aG crew ann'"
    ));
    let script = "echo $(id -un) $(id -Gn) $HOME $(grep CapEff /proc/self/status) >/dev/stdout; ls /root 2>&1 | grep -c denied";
    assert_eq!(
        user.sh(&format!("sbx exec {id} -u ann -- sh -c '{script}'")),
        "ann ann crew /home/ann CapEff: 0000000000000000\n1"
    );
    assert_eq!(user.sh(&format!("sbx exec {id} -u 77 -- id -G")), "77");
    assert_eq!(user.try_sh(&format!("sbx exec {id} -u ann --timeout 0.2 -- sleep 30")).code, 124);
    user.assert_fails(&format!("sbx exec {id} -u bob -- true"), 125, "no user \"bob\"");
    user.assert_fails(
        "sbx run --pool $(sbx pool create -q) -u root -- true",
        125,
        "no user but its own",
    );
}
