//! `local env` and `local stop`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustls_native_certs::load_certs_from_paths;
use sbx_client::LocalBackend;
use sbx_io::Doing;
use sbx_protocol::local::{GatewayRequest, JOB_DOMAIN, ROOTS_DIR};
use sbx_protocol::token::hex_digest;

use super::context::own_program;
use super::shell_env::{self, Changes, outer};
use crate::error::Error;
use crate::report::{self, Format};

/// Each would make the stock client use another token or endpoint, or none.
const OVERRIDES: [&str; 4] =
    ["HF_PROFILE", "HF_OIDC_RESOURCE", "HF_HUB_OFFLINE", "HUGGINGFACE_CO_STAGING"];
/// For OpenSSL, and for the two tools that look elsewhere first.
const ROOTS: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

pub async fn stop(format: Format) -> Result<(), Error> {
    let stopped = LocalBackend::from_env()?.stop().await?;
    if shell_env::is_changed() {
        report::note(
            r#"this shell's HTTPS traffic has no proxy now; run: eval "$(sbx local env --unset)""#,
        );
    }
    let sentence =
        if stopped { "Stopped the local backend" } else { "The local backend is not running" };
    Ok(format.result(vec![("stopped", stopped.into())], sentence)?)
}

pub async fn env(format: Format, unset: bool) -> Result<(), Error> {
    if unset {
        return Changes::undo().print(format);
    }
    let either_case = |name: &str| outer(name).or_else(|| outer(&name.to_uppercase()));
    let no_proxy = either_case("no_proxy").unwrap_or_default();
    let https_proxy =
        either_case("https_proxy").or_else(|| either_case("all_proxy")).unwrap_or_default();
    let backend = LocalBackend::from_env()?;
    let request = GatewayRequest { https_proxy, no_proxy };
    let gateway = backend.open_gateway(own_program()?, &request).await?;

    // The gateway goes on honouring the exceptions that would also cover it.
    let covers_jobs = |host: &str| JOB_DOMAIN.ends_with(host.trim_start_matches(['*', '.']));
    let exceptions = request.no_proxy.split(',').map(str::trim).filter(|host| !covers_jobs(host));
    let no_proxy = exceptions.chain(["127.0.0.1"]).collect::<Vec<_>>().join(",");
    let is_all_direct = request.no_proxy.split(',').any(|host| host.trim() == "*");
    let mut values = vec![
        ("HF_ENDPOINT", Some(gateway.endpoint)),
        ("HF_TOKEN", Some(gateway.token.expose().into())),
        ("HF_HUB_DISABLE_UPDATE_CHECK", Some("1".into())),
    ];
    values.extend(
        ["HTTPS_PROXY", "https_proxy"]
            .map(|name| (name, Some(gateway.https_proxy.expose().into()))),
    );
    values.extend(["NO_PROXY", "no_proxy"].map(|name| (name, Some(no_proxy.clone()))));
    for name in ROOTS {
        let file = write_roots(&backend.home().join(ROOTS_DIR), name, &gateway.authority_pem);
        values.push((name, Some(file.doing("writing the root certificates")?)));
    }
    values.extend(OVERRIDES.map(|name| (name, None)));
    if is_all_direct {
        values.extend(
            ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].map(|name| (name, None)),
        );
    }
    Changes::set(values).print(format)
}

/// A file of the roots that `variable` stood for, and of `authority`. Returns its path.
fn write_roots(dir: &Path, variable: &str, authority: &str) -> io::Result<String> {
    let named = outer(variable).or_else(|| outer(ROOTS[0])).map(PathBuf::from);
    let sources = match (named, outer("SSL_CERT_DIR")) {
        (Some(named), _) => vec![named],
        (None, Some(dirs)) => std::env::split_paths(&dirs).collect(),
        (None, None) => openssl_probe::candidate_cert_dirs().map(Into::into).collect(),
    };
    let path = dir.join(format!("{}.pem", hex_digest(&[format!("{sources:?}").as_bytes()])));
    let load = |source: &PathBuf| match source.is_dir() {
        true => load_certs_from_paths(None, Some(source)).certs,
        false => load_certs_from_paths(Some(source), None).certs,
    };
    let roots: BTreeSet<Vec<u8>> =
        sources.iter().flat_map(load).map(|root| root.to_vec()).collect();
    let roots: Vec<_> = roots.into_iter().map(|root| pem::Pem::new("CERTIFICATE", root)).collect();
    std::fs::create_dir_all(dir)?;
    // Another shell may be reading it.
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all((pem::encode_many(&roots) + authority).as_bytes())?;
    file.persist(&path)?;
    path.into_os_string().into_string().map_err(|_| io::Error::other("SBX_HOME is not UTF-8"))
}
