//! The labels and environment variables that make a job a sandbox or a pool's host.

pub mod label {
    /// `1` on every sandbox job.
    pub const SANDBOX: &str = "hf-sandbox";
    pub const MODE: &str = "hf-sandbox-mode";
    pub const NONCE: &str = "hf-sandbox-nonce";
    pub const POOL: &str = "hf-sandbox-pool";

    /// Made from a caller's key for a create. No two live sandboxes of a host share its value.
    pub const KEY: &str = "hf-sandbox-key";

    pub const MODE_DEDICATED: &str = "dedicated";
    pub const MODE_POOL: &str = "pool";
}

pub mod var {
    pub const ALLOW_UNVERIFIED_SERVER: &str = "SBX_ALLOW_UNVERIFIED_SERVER";
    pub const BIND: &str = "SBX_BIND";
    pub const CAPACITY: &str = "SBX_CAPACITY";
    pub const HF_TOKEN: &str = "HF_TOKEN";
    pub const HOST_MODE: &str = "SBX_HOST_MODE";
    pub const IDLE_TIMEOUT: &str = "SBX_IDLE_TIMEOUT";
    /// Set by the Jobs service.
    pub const JOB_ID: &str = "JOB_ID";
    pub const MAX_CONNECTIONS: &str = "SBX_MAX_CONNECTIONS";
    /// Read only by clients.
    pub const MAX_HOSTS: &str = "SBX_MAX_HOSTS";
    pub const MIN_LANDLOCK_ABI: &str = "SBX_MIN_LANDLOCK_ABI";
    pub const NETWORK: &str = "SBX_NETWORK";
    pub const PORT: &str = "SBX_PORT";
    pub const SERVER_MOUNT: &str = "SBX_SERVER_MOUNT";
    pub const SERVER_SHA256: &str = "SBX_SERVER_SHA256";
    pub const SERVER_URL: &str = "SBX_SERVER_URL";
    pub const TOKEN: &str = "SBX_TOKEN";
    pub const VERIFY_KEYS: &str = "SBX_VERIFY_KEYS";

    /// What the bootstrap reads, and keeps from the server.
    pub const OF_THE_BOOTSTRAP: [&str; 4] =
        [ALLOW_UNVERIFIED_SERVER, SERVER_MOUNT, SERVER_SHA256, SERVER_URL];
}

/// The name that the server is started under.
pub const SERVER_PROGRAM: &str = "sbx-server";
