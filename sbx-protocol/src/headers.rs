//! The request headers of the `keys` extension, with which a request can be repeated safely.

/// A create or a command start with a key that the server remembers gets the first answer again.
pub const KEY: &str = "idempotency-key";
/// The job that a request is meant for. Any other answers 421, before it looks at the token.
pub const JOB: &str = "x-sandbox-job";
/// The boot of the server that a request is meant for. A later one answers 412.
pub const BOOT: &str = "x-sandbox-boot";
/// With a key: only a repeat is wanted. If the key has been forgotten, the answer is 410.
pub const REPEAT_ONLY: &str = "x-sandbox-repeat-only";
/// On an answer: it repeats an earlier one.
pub const REPLAYED: &str = "idempotent-replayed";
