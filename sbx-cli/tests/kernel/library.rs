//! The client library against the local backend.

use sbx_client::{
    Command, Error, MemberOptions, PoolOptions, Sandbox, SandboxOptions, SandboxPool,
};
use sbx_sim::contract;
use tokio::io::AsyncReadExt;

use crate::support::ECHO_SERVER;
use crate::support::cli::User;

async fn one_of_each(client: &sbx_client::Client) -> Result<[Sandbox; 2], Error> {
    let pool = SandboxPool::create(client, PoolOptions::default(), 1).await?;
    Ok([
        Sandbox::create(client, SandboxOptions::default()).await?,
        pool.sandbox(MemberOptions::default()).await?,
    ])
}

#[tokio::test]
async fn real_sandboxes_keep_the_contract_of_the_fakes() -> Result<(), Error> {
    let user = User::root();
    let client = user.client();
    for sandbox in one_of_each(&client).await? {
        // Callers must be able to spawn what we give them.
        let client = client.clone();
        tokio::spawn(async move { contract::check(&client, sandbox).await }).await.unwrap()?;
    }
    Ok(())
}

#[tokio::test]
async fn the_proxy_url_and_headers_reach_a_port_without_a_token() -> Result<(), Error> {
    let user = User::root();
    for sandbox in one_of_each(&user.client()).await? {
        sandbox.spawn(Command::new(["python3", "-c", ECHO_SERVER])).await?;
        let headers = sandbox.proxy_headers()?;
        let headers: String =
            headers.iter().map(|(k, v)| format!("{k}: {}\n", v.to_str().unwrap())).collect();
        std::fs::write(user.path("headers"), headers)?;
        let url = sandbox.proxy_url(8080, "/dir/?a=1");
        let seen = user.sh(&format!("curl -fs --retry 20 --retry-delay 1 -H @headers '{url}'"));
        assert!(
            seen.contains(r#""/dir/?a=1""#)
                && !seen.contains("authorization")
                && !seen.contains("token"),
            "{seen}"
        );
        assert_eq!(user.sh(&format!("curl -so /dev/null -w '%{{http_code}}' '{url}'")), "401");
    }
    Ok(())
}

#[tokio::test]
async fn a_large_upload_that_fails_leaves_the_old_file_whole() -> Result<(), Error> {
    let user = User::root();
    for sandbox in one_of_each(&user.client()).await? {
        sandbox.files().write("d/f", "old").await?;
        let unreadable = tokio::fs::File::open("/").await?;
        let source = tokio::io::repeat(b'n').take(20 << 20).chain(unreadable);
        assert!(matches!(sandbox.files().upload("d/f", source, None).await, Err(Error::Io(_))));
        assert_eq!(sandbox.files().read("d/f").await?, b"old");
        crate::support::eventually("the ranges are gone", async || {
            sandbox.files().list("d").await.unwrap().len() == 1
        })
        .await;
    }
    Ok(())
}

#[tokio::test]
async fn a_file_replaced_during_a_download_is_an_error_not_a_mixture() -> Result<(), Error> {
    let user = User::root();
    let sandbox = Sandbox::create(&user.client(), SandboxOptions::default()).await?;
    sandbox.run(Command::shell("truncate -s 64M f; yes | head -c 64M >g")).await?;
    let (sink, mut downloaded) = tokio::io::duplex(1024);
    let replace = async {
        downloaded.read_u8().await.unwrap();
        sandbox.run(Command::shell("mv g f")).await.unwrap();
        tokio::io::copy(&mut downloaded, &mut tokio::io::sink()).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(sandbox.files().download("f", sink), replace);
    assert!(matches!(outcome, Err(Error::FileReplaced(_))), "{outcome:?}");
    Ok(())
}

#[tokio::test]
async fn a_listing_longer_than_a_page_is_whole() -> Result<(), Error> {
    let user = User::root();
    let sandbox = Sandbox::create(&user.client(), SandboxOptions::default()).await?;
    sandbox.run(Command::shell("mkdir d; cd d; seq 25000 | xargs touch")).await?;
    assert_eq!(sandbox.files().list("d").await?.len(), 25_000);
    Ok(())
}
