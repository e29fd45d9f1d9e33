//! The backend that a command talks to, and the format in which it answers.

use sbx_client::{Client, JobOptions, LocalBackend, Sandbox, Token};
use sbx_io::Doing;

use crate::args::Backend;
use crate::error::Error;
use crate::report::{self, Format};
use crate::values::SandboxName;

pub struct Context {
    pub backend: Backend,
    pub namespace: Option<String>,
    pub format: Format,
}

impl Context {
    /// Starts the local backend if need be.
    pub async fn client(&self) -> Result<Client, Error> {
        let client = match self.backend {
            Backend::Local => LocalBackend::from_env()?.start(own_program()?)?,
            Backend::Hf => Client::hf().await?.on_wait(|reason| report::note(reason)),
        };
        in_namespace(client, self.namespace.as_deref())
    }

    /// Without a local backend there is nothing to find, so none is started.
    pub async fn running_client(&self) -> Result<Option<Client>, Error> {
        match self.backend {
            Backend::Local => LocalBackend::from_env()?
                .connect()?
                .map(|client| in_namespace(client, self.namespace.as_deref()))
                .transpose(),
            Backend::Hf => self.client().await.map(Some),
        }
    }

    pub async fn client_of(&self, name: &SandboxName) -> Result<Client, Error> {
        let gone = || sbx_client::Error::SandboxGone(name.id.clone());
        let client = self.running_client().await?.ok_or_else(gone)?;
        in_namespace(client, name.namespace.as_deref())
    }

    pub async fn sandbox(&self, name: &SandboxName) -> Result<Sandbox, Error> {
        Ok(Sandbox::connect(&self.client_of(name).await?, &name.id).await?)
    }

    /// Says what the local backend does in place of what was named, or refuses it.
    pub fn check_job(&self, image: Option<&String>, job: &JobOptions) -> Result<(), Error> {
        match (self.backend, image) {
            (Backend::Local, _) if job.server.is_some() => {
                return Err(Error::Refused(
                    "--server needs --backend hf; local jobs run this sbx".into(),
                ));
            }
            (Backend::Local, Some(image)) => report::note(format_args!(
                "no image is pulled; this machine's own system stands in for {image}"
            )),
            _ => {}
        }
        Ok(())
    }

    /// A local client's own token is the backend's, which no job may see.
    pub fn token_to_pass_by_hand(&self, is_forwarded: bool) -> Result<Option<Token>, Error> {
        let is_needed = is_forwarded && self.backend == Backend::Local;
        Ok(is_needed.then(sbx_client::stored_hf_token).transpose()?)
    }
}

pub fn own_program() -> std::io::Result<std::path::PathBuf> {
    std::env::current_exe().doing("finding sbx itself")
}

fn in_namespace(client: Client, namespace: Option<&str>) -> Result<Client, Error> {
    Ok(namespace.into_iter().try_fold(client, Client::with_namespace)?)
}
