//! What a pooled sandbox cannot do. Each action is first shown to work in a dedicated one.

use serde_json::json;

use crate::support::eventually;
use crate::support::wire::Target;

/// The errno's name, or `ok`.
async fn attempt(sandbox: &Target, python: &str) -> String {
    let script = format!(
        "import errno, os, socket\ntry:\n    {python}\n    print('ok')\n\
         except OSError as e:\n    print(errno.errorcode[e.errno])"
    );
    let ran = sandbox.exec(json!({"cmd": ["python3", "-c", script]})).await;
    assert_eq!(ran.stderr, "");
    ran.stdout.trim().to_owned()
}

#[tokio::test]
async fn shared_places_are_closed() {
    let (unconfined, confined) = (Target::dedicated().await, Target::pooled().await);
    let actions = [
        ("open('/tmp/f', 'w')", "EACCES"),
        ("os.listdir('/tmp')", "EACCES"),
        ("open('/var/tmp/f', 'w')", "EACCES"),
        ("open('/dev/shm/f', 'w')", "EACCES"),
        ("open('/etc/f', 'w')", "EACCES"),
        ("socket.socket().bind(('127.0.0.1', 8080))", "EACCES"),
        ("os.setuid(20100)", "EPERM"),
    ];
    for (action, denial) in actions {
        assert_eq!(attempt(&unconfined, action).await, "ok", "{action}");
        assert_eq!(attempt(&confined, action).await, denial, "{action}");
    }
    confined.sh("mktemp && mkdir a b && touch a/f && mv a/f b/ && ln b/f a/f").await;
}

#[tokio::test]
async fn a_neighbour_is_out_of_reach() {
    let host = Target::host(&[]).await;
    let (victim, neighbour) = (host.create(json!({})).await, host.create(json!({})).await);
    let listen =
        "import socket, time\ns = socket.socket(socket.AF_UNIX); s.bind('\\0v'); s.listen()
open('secret', 'w'); time.sleep(300)";
    let pid = victim.spawn(json!(["python3", "-c", listen])).await["pid"].take();
    eventually("it listens", async || victim.get("/files/stat?path=secret").await.status == 200)
        .await;
    let actions = [
        (format!("open('{}/secret')", victim.home), "EACCES"),
        (format!("open('/proc/{pid}/environ')"), "EACCES"),
        (format!("open('/proc/{pid}/mem')"), "EACCES"),
        (format!("os.kill({pid}, 0)"), "EPERM"),
        ("socket.socket(socket.AF_UNIX).connect('\\0v')".into(), "EPERM"),
    ];
    for (action, denial) in actions {
        assert_eq!(attempt(&victim, &action).await, "ok", "{action}");
        assert_eq!(attempt(&neighbour, &action).await, denial, "{action}");
    }
}

#[tokio::test]
async fn the_supervisor_is_out_of_reach() {
    let (unconfined, confined) = (Target::dedicated().await, Target::pooled().await);
    for (action, denial) in
        [("os.kill(os.getppid(), 0)", "EPERM"), ("open(f'/proc/{os.getppid()}/mem')", "EACCES")]
    {
        assert_eq!(attempt(&confined, action).await, denial, "{action}");
    }
    assert_eq!(attempt(&unconfined, "os.kill(os.getppid(), 0)").await, "ok");
}

#[tokio::test]
async fn identity_environment_and_limits_are_the_sandboxs_own() {
    let host = Target::host(&[("JOB_ONLY", "1")]).await;
    let sandbox = host
        .create(json!({"env": {"A": "sandbox", "B": "sandbox"}, "max_procs": 5, "max_mem_mb": 64}))
        .await;
    let env = sandbox.exec(json!({"cmd": ["env"], "env": {"B": "command"}})).await.stdout;
    let names: Vec<&str> = env.lines().map(|line| line.split('=').next().unwrap()).collect();
    assert_eq!(
        names,
        ["A", "B", "HOME", "LOGNAME", "PATH", "SBX_PROXY_DIR", "SBX_SANDBOX_ID", "TMPDIR", "USER"]
    );
    assert!(env.starts_with("A=sandbox\nB=command\n"));

    let uid: u32 = sandbox.sh("id -u").await.trim().parse().unwrap();
    assert!(uid >= 20_000);
    let ids = format!("{uid}\t{uid}\t{uid}\t{uid}");
    let expected = format!(
        "Uid:\t{ids}\nGid:\t{ids}\nGroups:\t \nCapPrm:\t0000000000000000\nNoNewPrivs:\t1\n"
    );
    assert_eq!(
        sandbox.sh("grep -E '^(Uid|Gid|Groups|CapPrm|NoNewPrivs)' /proc/self/status").await,
        expected
    );
    assert_eq!(
        sandbox.sh("stat -c %a .; ulimit -Hv; ulimit -Hn; ulimit -Hc").await,
        "700\nunlimited\n4096\n0\n"
    );

    assert_eq!(
        attempt(&sandbox, "import mmap; mmap.mmap(-1, 128 << 20, mmap.MAP_PRIVATE)").await,
        "ENOMEM"
    );
    let fork_four = "[os.fork() or os._exit(0) for _ in range(4)]";
    assert_eq!(
        attempt(&sandbox, &format!("{fork_four}; [os.wait() for _ in range(4)]")).await,
        "ok"
    );
    assert_eq!(attempt(&sandbox, &format!("{fork_four}; os.fork()")).await, "EAGAIN");
    // At a change of uid, unlike at a fork, the kernel does not count the process itself.
    for _ in 0..6 {
        sandbox.spawn(json!(["sleep", "300"])).await;
    }
    sandbox.send("POST", "/exec", r#"{"cmd":["true"]}"#).await.assert_refused(400, "max_procs");
}
