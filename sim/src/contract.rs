//! What a sandbox does, whatever is behind the seams. It runs against the fakes here and against
//! the real kernel in `sbx-cli`, which keeps the two alike.

use std::time::Duration;

use sbx_client::{
    CacheStore, Client, Command, Error, Kind, LogEvent, Mode, OutputEvent, Sandbox, StartFailure,
};

/// Panics at the first difference. The sandbox is killed at the end.
pub async fn check(client: &Client, sandbox: Sandbox) -> Result<(), Error> {
    commands(&sandbox).await?;
    processes(&sandbox).await?;
    logs(&sandbox).await?;
    keys(client, &sandbox).await?;
    files(&sandbox).await?;
    refused_file_requests(&sandbox).await?;
    pausing(&sandbox).await?;
    forks(&sandbox).await?;
    lifecycle(client, sandbox).await
}

async fn commands(sandbox: &Sandbox) -> Result<(), Error> {
    let output =
        sandbox.run(Command::shell("echo $A; echo oops >&2; exit 3").env("A", "hi")).await?;
    assert_eq!((&*output.stdout, &*output.stderr), (&b"hi\n"[..], &b"oops\n"[..]));
    assert_eq!((output.exit.exit_code, output.exit.signal), (Some(3), None));

    let numbers = crate::fakes::numbers(50_000);
    assert!(sandbox.run(Command::new(["seq", "50000"])).await?.stdout == numbers.as_bytes());
    assert!(sandbox.run(Command::new(["cat"]).stdin(&numbers)).await?.stdout == numbers.as_bytes());
    assert_eq!(sandbox.run(Command::new(["cat"])).await?.stdout, b"");

    let cat = sandbox.start(Command::new(["cat"]).open_stdin()).await?;
    assert!(cat.process()?.write_stdin(&b"a\xff\0b"[..]).await?);
    cat.process()?.close_stdin().await?;
    assert_eq!(cat.collect().await?.stdout, b"a\xff\0b");

    let late =
        sandbox.run(Command::shell("echo one; sleep 300").timeout(Duration::from_secs(1))).await?;
    assert_eq!(
        (&*late.stdout, late.exit.timed_out, late.exit.signal),
        (&b"one\n"[..], true, Some(9))
    );

    let missing = sandbox.run(Command::new(["no-such-program"])).await;
    assert!(
        matches!(missing, Err(Error::CannotRun { failure: StartFailure::NotFound, .. })),
        "{missing:?}"
    );
    let nowhere = sandbox.run(Command::shell("exit 0").cwd("no-such-dir")).await;
    assert!(
        matches!(&nowhere, Err(Error::Invalid(text)) if text.contains("no-such-dir")),
        "{nowhere:?}"
    );
    Ok(())
}

async fn processes(sandbox: &Sandbox) -> Result<(), Error> {
    let started = sandbox.spawn(Command::new(["sleep", "300"]).tag("nap")).await?;
    let listed = sandbox.processes().await?;
    let seen: Vec<_> = listed.iter().map(|p| (p.id, p.pid, p.running, p.tag.as_deref())).collect();
    assert_eq!(seen, [(started.id, started.pid, true, Some("nap"))]);
    assert!(sandbox.process(started.id).kill().await?);
    assert!(!sandbox.process(started.id).kill().await?);
    assert_eq!(sandbox.processes().await?, []);

    let mut sleeper = sandbox.start(Command::new(["sleep", "300"])).await?;
    assert!(sleeper.process()?.signal(15).await?);
    assert!(
        matches!(sleeper.next().await?, OutputEvent::Exit(exit) if exit.signal == Some(15) && !exit.timed_out)
    );

    sandbox.spawn(Command::shell("exit 7")).await?;
    while sandbox.processes().await?[0].running {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(sandbox.processes().await?[0].exit_code, Some(7));
    Ok(())
}

async fn logs(sandbox: &Sandbox) -> Result<(), Error> {
    let id = sandbox.spawn(Command::shell("echo a >&2; cat").open_stdin()).await?.id;
    let mut follower = sandbox.process(id).logs(true).await?;
    assert_eq!(follower.next().await?, Some(LogEvent::Stderr("a\n".into())));
    // Each handle is a writer of its own.
    for text in ["b", "c"] {
        assert!(sandbox.process(id).write_stdin(text).await?);
        assert_eq!(follower.next().await?, Some(LogEvent::Stdout(text.into())));
    }
    let mut visitor = sandbox.process(id).logs(false).await?;
    for event in [Some(LogEvent::Stderr("a\n".into())), Some(LogEvent::Stdout("bc".into())), None] {
        assert_eq!(visitor.next().await?, event);
    }
    sandbox.process(id).close_stdin().await?;
    assert!(matches!(follower.next().await?, Some(LogEvent::Exit(exit)) if exit.success()));
    assert_eq!(follower.next().await?, None);
    assert!(!sandbox.process(id).write_stdin("late").await?);
    Ok(())
}

async fn keys(client: &Client, sandbox: &Sandbox) -> Result<(), Error> {
    let elsewhere = Sandbox::connect(client, sandbox.id()).await?;
    let nap = || Command::new(["sleep", "300"]).key("nap");
    let started = sandbox.spawn(nap()).await?;
    assert_eq!(elsewhere.spawn(nap()).await?, started);
    assert!(matches!(sandbox.spawn(nap().tag("other")).await, Err(Error::Invalid(_))));
    sandbox.process(started.id).kill().await?;

    let show = || Command::new(["cat", "once"]).key("show");
    for content in ["first", "second"] {
        sandbox.files().write("once", content).await?;
        assert_eq!(elsewhere.run(show()).await?.stdout, b"first");
    }
    let flood = || Command::new(["seq", "50000"]).key("flood");
    sandbox.run(flood()).await?;
    assert!(matches!(sandbox.run(flood()).await, Err(Error::OutputLost(_))));
    Ok(())
}

async fn files(sandbox: &Sandbox) -> Result<(), Error> {
    let files = sandbox.files();
    files.upload("work/a/one", &b"a long first draft"[..], Some(Mode::new(0o750))).await?;
    files.write("work/a/one", "final").await?;
    let entry = files.stat("work/a/one").await?;
    assert_eq!(
        (&*entry.name, entry.kind, entry.size, entry.mode),
        ("one", Kind::File, 5, Mode::new(0o750))
    );
    assert_eq!(sandbox.run(Command::new(["cat", "one"]).cwd("work/a")).await?.stdout, b"final");

    // Nothing, exactly two ranges, and two ranges and a bit.
    for size in [0, 8 << 20, (8 << 20) + 5] {
        let content: Vec<u8> = (0..=250).cycle().take(size).collect();
        files.write("work/b", &content).await?;
        assert!(files.read("work/b").await? == content, "{size} bytes came back changed");
    }
    files.mkdir("work/c/d").await?;
    files.mkdir("work/c/d").await?;
    let listed: Vec<_> =
        files.list("work").await?.into_iter().map(|entry| (entry.name, entry.kind)).collect();
    assert_eq!(
        listed,
        [("a".into(), Kind::Dir), ("b".into(), Kind::File), ("c".into(), Kind::Dir)]
    );

    files.delete("work/c", true).await?;
    assert!(!files.exists("work/c/d").await? && !files.exists("work/b/below-a-file").await?);
    Ok(())
}

async fn refused_file_requests(sandbox: &Sandbox) -> Result<(), Error> {
    let files = sandbox.files();
    files.write("kept/file", "kept").await?;
    assert!(matches!(files.read("kept/none").await, Err(Error::FileNotFound(_))));
    assert!(matches!(files.delete("kept/none", false).await, Err(Error::FileNotFound(_))));
    assert!(matches!(files.read("kept").await, Err(Error::Invalid(_))));
    assert!(matches!(files.write("kept", "x").await, Err(Error::Invalid(_))));
    assert!(matches!(files.list("kept/file").await, Err(Error::Invalid(_))));
    assert!(matches!(files.mkdir("kept/file").await, Err(Error::Invalid(_))));
    assert!(matches!(files.delete("kept", false).await, Err(Error::Invalid(_))));
    assert_eq!(files.read("kept/file").await?, b"kept");
    Ok(())
}

async fn pausing(sandbox: &Sandbox) -> Result<(), Error> {
    let generation = || sandbox.execution().map(|execution| execution.generation);
    let mut cat =
        sandbox.start(Command::new(["cat"]).open_stdin().timeout(Duration::from_secs(3))).await?;
    sandbox.pause().await?;
    sandbox.pause().await?;
    assert!(matches!(sandbox.run(Command::shell("exit 0")).await, Err(Error::Paused)));
    sandbox.files().write("paused", "still writable").await?;
    assert!(cat.process()?.write_stdin("a").await?);
    // Longer than its timeout, which stands still too.
    assert!(tokio::time::timeout(Duration::from_millis(3200), cat.next()).await.is_err());

    assert_eq!(generation(), Some(1));
    sandbox.resume().await?;
    sandbox.resume().await?;
    assert_eq!((generation(), cat.next().await?), (Some(2), OutputEvent::Stdout("a".into())));
    cat.process()?.close_stdin().await?;
    assert!(cat.collect().await?.exit.success());
    Ok(())
}

async fn forks(sandbox: &Sandbox) -> Result<(), Error> {
    if sandbox.id().member.is_none() {
        assert!(matches!(sandbox.fork(1).await, Err(Error::Invalid(_))));
        return Ok(());
    }
    sandbox.files().delete("work/b", false).await?;
    let forks = sandbox.fork(2).await?;
    forks[0].files().write("kept/file", "changed").await?;
    for other in [sandbox, &forks[1]] {
        assert_eq!(other.run(Command::new(["cat", "kept/file"])).await?.stdout, b"kept");
    }
    assert_eq!(forks[1].files().stat("work/a/one").await?.mode, Mode::new(0o750));
    Sandbox::kill_all(&forks).await
}

async fn lifecycle(client: &Client, sandbox: Sandbox) -> Result<(), Error> {
    let is_listed =
        async || Ok::<_, Error>(Sandbox::list(client).await?.iter().any(|s| s.id == *sandbox.id()));
    assert!(is_listed().await?);
    let again = Sandbox::connect(client, sandbox.id()).await?;
    assert_eq!(again.files().read("kept/file").await?, b"kept");

    again.kill().await?;
    assert!(!is_listed().await?);
    assert!(matches!(sandbox.run(Command::shell("exit 0")).await, Err(Error::SandboxGone(_))));
    assert!(matches!(Sandbox::connect(client, sandbox.id()).await, Err(Error::SandboxGone(_))));
    sandbox.kill().await
}

/// What the disk under the pool cache does.
pub async fn check_store(store: &dyn CacheStore) -> std::io::Result<()> {
    assert_eq!(store.read("c/p.json").await, None);
    let held = store.lock("c/p.json").await?;
    assert!(tokio::time::timeout(Duration::from_millis(50), store.lock("c/p.json")).await.is_err());
    for content in [Some(b"a long first draft".to_vec()), Some(b"final".to_vec()), None] {
        store.replace("c/p.json", content.clone()).await?;
        assert_eq!(store.read("c/p.json").await, content);
    }
    drop(held);
    drop(store.lock("c/p.json").await?);
    let _held = store.lock("c/q.json").await?;
    store.replace("c/q.json", Some(b"kept".to_vec())).await
}
