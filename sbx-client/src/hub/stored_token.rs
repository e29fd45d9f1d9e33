//! The token that a user has logged in with.

use std::io;
use std::path::Path;

use ini::{Ini, ParseOption};
use sbx_io::Doing;
use sbx_protocol::job_settings::var;
use sbx_protocol::token::Token;

use crate::{Error, environment};

/// That of `HF_PROFILE` if this is set; else `HF_TOKEN`, `HUGGING_FACE_HUB_TOKEN` or the token file.
pub fn stored_hf_token() -> Result<Token, Error> {
    let file = environment::path("HF_TOKEN_PATH")
        .or_else(|| Some(environment::hf_home()?.join("token")))
        .unwrap_or_default();
    let variable = [var::HF_TOKEN, "HUGGING_FACE_HUB_TOKEN"]
        .into_iter()
        .find_map(|name| Some((name.to_owned(), environment::text(name)?)));
    let (source, text) = match (environment::text("HF_PROFILE"), variable) {
        (Some(profile), _) => (
            format!("profile {profile}"),
            of_profile(&file.with_file_name("stored_tokens"), &profile)?,
        ),
        (None, Some(found)) => found,
        (None, None) => (file.display().to_string(), read(&file)?),
    };
    match text.trim() {
        "" => Err(Error::NoToken("run `hf auth login`, or set HF_TOKEN".into())),
        token if token.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(Token::new(token)),
        _ => Err(Error::NoToken(format!("{source} holds something besides one token"))),
    }
}

/// Empty if there is no such file.
fn read(file: &Path) -> io::Result<String> {
    match std::fs::read_to_string(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        text => Ok(text.doing(file.display())?.trim_start_matches('\u{FEFF}').into()),
    }
}

fn of_profile(file: &Path, profile: &str) -> Result<String, Error> {
    let plain = ParseOption { enabled_escape: false, enabled_quote: false, ..Default::default() };
    let stored = Ini::load_from_str_opt(&read(file)?, plain).map_err(|error| {
        Error::NoToken(format!("{} is damaged at line {}", file.display(), error.line))
    })?;
    let token = stored.get_from(Some(format!("oauth-{profile}")), "hf_token");
    token.map(Into::into).ok_or_else(|| {
        Error::NoToken(format!("HF_PROFILE is {profile:?}, which {} lacks", file.display()))
    })
}
