//! What the `path` of a file request means.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use sbx_protocol::json::Invalid;
use sbx_protocol::{limits, os_text};

pub fn to_os(text: &str) -> OsString {
    OsString::from_vec(os_text::decode(text))
}

pub fn to_text(path: impl AsRef<Path>) -> String {
    os_text::encode(path.as_ref().as_os_str().as_bytes())
}

/// In a pool, the result is `home` or a plain path below it. Otherwise the kernel decides.
pub fn resolve(home: Option<&Path>, text: &str) -> Result<PathBuf, Invalid> {
    let path = PathBuf::from(to_os(text));
    match path.as_os_str().len() {
        0 => Err(Invalid::field("path", "is missing or empty")),
        len if len > limits::PATH_BYTES => {
            Err(Invalid::field("path", format!("longer than {} bytes", limits::PATH_BYTES)))
        }
        _ if text.contains('\0') => Err(Invalid::field("path", "holds a NUL")),
        _ => Ok(home.map(|home| rooted(home, &path)).unwrap_or(path)),
    }
}

fn rooted(home: &Path, path: &Path) -> PathBuf {
    let mut rooted = home.to_owned();
    // A path that `pwd` or a listing printed is already inside the home.
    for component in path.strip_prefix(home).unwrap_or(path).components() {
        match component {
            Component::Normal(name) => rooted.push(name),
            Component::ParentDir if rooted != home => drop(rooted.pop()),
            _ => {}
        }
    }
    rooted
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HOME: &str = "/sbx/homes/a1";

    fn in_home(text: &str) -> PathBuf {
        resolve(Some(Path::new(HOME)), text).unwrap()
    }

    #[test]
    fn every_spelling_names_the_same_file() {
        for text in ["a", "/a", "../a", "./b/../a/", "//a", "/sbx/homes/a1/a", "/sbx/homes/a1/../a"]
        {
            assert_eq!(in_home(text), Path::new("/sbx/homes/a1/a"), "{text}");
        }
        assert_eq!(in_home("/sbx/homes/a10"), Path::new("/sbx/homes/a1/sbx/homes/a10"));
    }

    proptest! {
        #[test]
        fn no_path_leaves_the_home_and_results_are_stable(
            text in "(/sbx/homes/a1)?(/|\\.|\\.\\.|\\.\\./|sbx/|homes/|a1|b2|雪| |\u{10FFFF}){1,14}",
        ) {
            let path = in_home(&text);
            let below = path.as_os_str().as_bytes().strip_prefix(HOME.as_bytes()).unwrap();
            let mut names = below.split(|byte| *byte == b'/');
            prop_assert_eq!(names.next(), Some(&b""[..]));
            prop_assert!(names.all(|name| !matches!(name, b"" | b"." | b"..")));
            prop_assert_eq!(in_home(&to_text(&path)), path);
        }
    }
}
