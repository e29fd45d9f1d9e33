//! Archives that try to leave the destination, or to use up memory.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use tar::EntryType::{self, Char, Directory, Fifo, GNULongName, Link, Regular, Symlink};
use tar::Header;

/// Names go in as they are. `OUT` in them is a directory beside the destination.
type Entry<'a> = (EntryType, &'a str, &'a str);

fn header(kind: EntryType, name: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_link_name_literal(target).unwrap();
    header.set_entry_type(kind);
    header.set_mode(0o6777);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

/// Returns the error, having checked that nothing outside has changed.
fn unpack(entries: &[Entry<'_>]) -> String {
    let scratch = tempfile::tempdir().unwrap();
    let (root, out) = (scratch.path().join("root"), scratch.path().join("out"));
    fs::create_dir(&out).unwrap();
    fs::write(out.join("f"), "mine").unwrap();
    let look = || {
        [&out, &out.join("f")].map(|path| {
            fs::metadata(path).map(|found| (found.mode(), found.nlink(), found.mtime())).unwrap()
        })
    };
    let (before, mut archive) = (look(), Vec::new());
    for (kind, name, target) in entries {
        let [name, target] = [name, target].map(|text| text.replace("OUT", out.to_str().unwrap()));
        archive.extend(header(*kind, &name, &target, if kind.is_file() { 512 } else { 0 }));
        archive.extend([b'x'; 512].iter().filter(|_| kind.is_file()));
    }
    archive.extend([0; 1024]);
    let outcome = sbx_tree::unpack(&mut &archive[..], &root, None);
    assert_eq!(
        (look(), &*fs::read_to_string(out.join("f")).unwrap()),
        (before, "mine"),
        "{entries:?}"
    );
    assert_eq!(
        [scratch.path(), &out].map(|dir| fs::read_dir(dir).unwrap().count()),
        [2, 1],
        "{entries:?}"
    );
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o7000, 0);
        assert!(!entry.file_name().to_string_lossy().starts_with(sbx_tree::STAGING_PREFIX));
    }
    outcome.err().map(|error| error.to_string()).unwrap_or_default()
}

#[test]
fn what_would_leave_the_destination_is_refused() {
    let cases: [(&[Entry<'_>], &str); 12] = [
        (&[(Regular, "../new", "")], "leads out"),
        (&[(Regular, "a/../../out/f", "")], "leads out"),
        (&[(Regular, "OUT/f", "")], "leads out"),
        (&[(Directory, "..", "")], "leads out"),
        (&[(Link, "l", "OUT/f")], "leads out"),
        (&[(Link, "l", "../out/f")], "leads out"),
        (&[(Symlink, "l", "OUT"), (Regular, "l/f", "")], "in the way"),
        (&[(Symlink, "l", ".."), (Directory, "l", "")], "in the way"),
        (&[(Symlink, "l", "OUT"), (Link, "h", "l/f")], "in the way"),
        (&[(Directory, "d", ""), (Symlink, "d", "OUT")], "Is a directory"),
        (&[(Symlink, ".", "OUT")], "Is a directory"),
        (&[(Char, "c", ""), (Fifo, "p", "")], "not a file"),
    ];
    for (entries, cause) in cases {
        assert!(unpack(entries).contains(cause), "{entries:?}: {}", unpack(entries));
    }
}

#[test]
fn a_link_is_replaced_and_never_written_through() {
    assert_eq!(unpack(&[(Symlink, "l", "OUT/f"), (Regular, "l", "")]), "");
    assert_eq!(
        unpack(&[(Symlink, "l", "OUT/f"), (Link, "h", "l"), (Regular, "h", ""), (Link, "h", "h")]),
        ""
    );
}

#[test]
fn an_endless_name_is_refused_early() {
    let (scratch, head) = (tempfile::tempdir().unwrap(), header(GNULongName, "n", "", 1 << 32));
    let mut source = head.chain(io::repeat(b'a')).take(1 << 30);
    assert!(
        sbx_tree::unpack(&mut source, scratch.path(), None)
            .unwrap_err()
            .to_string()
            .contains("64 KiB")
    );
    assert!(source.limit() > (1 << 30) - (1 << 20));
}

#[test]
fn an_archive_that_is_cut_anywhere_is_an_error_and_leaves_no_half_file() {
    let (from, to, mut archive) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), Vec::new());
    fs::write(from.path().join("f"), [b'n'; 700]).unwrap();
    sbx_tree::pack(from.path(), &mut archive, &mut |_| ()).unwrap();
    assert_eq!(sbx_tree::measure(from.path()).unwrap(), archive.len() as u64);
    for len in 0..archive.len() - 512 {
        fs::write(to.path().join("f"), "old").unwrap();
        assert!(sbx_tree::unpack(&mut &archive[..len], to.path(), None).is_err(), "{len}");
        assert!([3, 700].contains(&fs::read(to.path().join("f")).unwrap().len()));
        assert_eq!(fs::read_dir(to.path()).unwrap().count(), 1);
    }
}
