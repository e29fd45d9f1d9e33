//! The accounts of a dedicated sandbox. A static server cannot ask libc for them.

use std::path::Path;

use sbx_protocol::json::Invalid;
use sbx_protocol::os_text;

use crate::error::ApiError;
use crate::sandbox::Sandbox;
use crate::seams::{Disk, User};

const TABLE_BYTES: usize = 4 * 1024 * 1024;

type Variables = Vec<(String, String)>;

/// `name` may be a uid, which needs no account.
pub async fn find(sandbox: &Sandbox, name: &str) -> Result<(User, Variables), ApiError> {
    let read = |disk: &dyn Disk, etc: &Path| {
        let table = |name| disk.open(&etc.join(name))?.reader.read_at(0, TABLE_BYTES);
        Ok(["passwd", "group"].map(|name| os_text::encode(&table(name).unwrap_or_default())))
    };
    let [passwd, group] = sandbox.at_path(Path::new("/etc"), read).await?;
    let unknown = || Invalid::field("user", format!("/etc/passwd has no user {name:?}")).into();
    look_up(name, &passwd, &group).ok_or_else(unknown)
}

fn look_up(wanted: &str, passwd: &str, group: &str) -> Option<(User, Variables)> {
    // The kernel takes the largest for "leave it as it is".
    let id = |text: &str| text.parse().ok().filter(|id| *id != u32::MAX);
    for line in passwd.lines() {
        let [name, _, uid, gid, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else {
            continue;
        };
        if name != wanted && uid != wanted {
            continue;
        }
        let of_member = |line: &str| {
            let mut fields = line.split(':').skip(2);
            let gid = id(fields.next()?);
            gid.filter(|_| {
                fields.next().is_some_and(|all| all.split(',').any(|member| member == name))
            })
        };
        let groups = id(gid).into_iter().chain(group.lines().filter_map(of_member)).collect();
        let variables = [("HOME", home), ("USER", name), ("LOGNAME", name)];
        let variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        return Some((User { uid: id(uid)?, gid: id(gid)?, groups }, variables));
    }
    id(wanted).map(|uid| (User { uid, gid: uid, groups: Vec::new() }, Vec::new()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_or_a_uid_gives_the_account_and_its_groups() {
        let passwd = "# comment\nroot:x:0:0::/root:/bin/sh\r\n\nann:x:7:8:Ann:/home/ann:/bin/sh";
        let ids = |name| {
            let (user, variables) = look_up(name, passwd, "a:x:20:anna\nb:x:21:bo,ann\r\nbroken")?;
            Some((user.uid, user.gid, user.groups, variables.first().map(|(_, home)| home.clone())))
        };
        for name in ["ann", "7"] {
            assert_eq!(ids(name), Some((7, 8, vec![8, 21], Some("/home/ann".into()))));
        }
        assert_eq!(ids("9"), Some((9, 9, vec![], None)));
        assert_eq!([ids("an"), ids(""), ids("4294967295")], [None, None, None]);
    }
}
