//! Snapshots.

use sbx_client::{Error, Snapshot};

use crate::support::cli::in_a_pool_of;

/// Written by the first release that had the format. It must open in every later one.
const VERSION_1: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kernel/support/snapshot-v1.tar");

#[test]
fn a_snapshot_has_the_files_quotas_and_policy_but_no_secret() {
    let script = r#"id=$(sbx create -q --pool $pool -e KEY=s3cret --max-procs 9 --network none); dir=.
        run 'mkdir d; head -c 3M /dev/urandom >d/f; ln -s d/f link; chmod 750 d/f'; state='cksum link; stat -c %a d/f'
        sbx snapshot -q $id saved.tar; stat -c %a saved.tar; before=$(run "$state"); run 'rm -r d'
        grep -c -e s3cret -e sbx1: -e $(field '["token"]' <.local/state/sbx/backend.json) saved.tar || true
        mkdir out; tar -xf saved.tar -C out; (cd out; sha256sum --quiet -c SHA256SUMS; cat sbx-snapshot.json)

        sbx local stop >/dev/null; pool=$(sbx pool create -q)
        id=$(sbx restore -q saved.tar --pool $pool --max-mem-mb 77 2>said); cat said; [ "$(run "$state")" = "$before" ]
        sbx stats --json $id | field '["quota"]'; run '(: <>/dev/udp/127.0.0.1/53) 2>&1 | grep -cm1 denied || true'
        sbx restore saved.tar --pool $pool --max-disk-mb 1 2>&1 | grep -o max_disk_mb || true
        printf x | dd of=saved.tar bs=1 seek=2000000 conv=notrunc status=none; printf y | dd of=saved.tar bs=1 seek=2000001 conv=notrunc status=none
        sbx restore saved.tar --pool $pool 2>&1 | grep -o damaged || true; sbx ls -q | wc -l"#;
    let expected = r#"saved.tar
600
0
{"version":1,"quota":{"max_procs":9,"max_mem_mb":2048,"max_disk_mb":8192},"network":"none","variables":["KEY"]}
sbx: a snapshot has no values of variables; pass -e for KEY
{'max_disk_mb': 8192, 'max_mem_mb': 77, 'max_procs': 9}
1
max_disk_mb
damaged
1"#;
    assert_eq!(in_a_pool_of(3, script), expected);
}

#[test]
fn version_1_opens_whole() {
    let script = format!(
        "id=$(sbx restore -q {VERSION_1} --pool $pool -e KEY=new); dir=.
        run 'cat link; stat -c \"%a %h %Y\" d/run; echo $KEY'; sbx stats --json $id | field '[\"quota\"][\"max_procs\"]'"
    );
    assert_eq!(in_a_pool_of(2, &script), "kept\n750 2 1000000000\nnew\n9");
}

#[tokio::test]
async fn any_changed_missing_or_added_byte_is_refused() {
    let (whole, file) =
        (std::fs::read(VERSION_1).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let refusal = async |bytes: &[u8]| {
        std::fs::write(file.path(), bytes).unwrap();
        match Snapshot::open(file.path()).await {
            Err(Error::Invalid(cause)) => Some(cause),
            opened => opened.map(|_| None).unwrap(),
        }
    };
    assert_eq!(refusal(&whole).await, None);
    for index in 0..whole.len() {
        let mut changed = whole.clone();
        changed[index] ^= 1;
        assert!(refusal(&changed).await.is_some(), "byte {index}");
    }
    for len in (0..whole.len()).step_by(128) {
        assert!(refusal(&whole[..len]).await.is_some(), "{len} bytes");
    }
    assert!(refusal(&[&whole[..], b"\0"].concat()).await.is_some());
    let mut newer = whole.clone();
    newer[512..524].copy_from_slice(br#"{"version":2"#);
    assert!(refusal(&newer).await.unwrap().contains("needs a newer sbx"));
}
