//! The headers with which a request can be repeated safely, or its refusal be understood.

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

/// On a refusal that had no effect: a [`crate::identity::Verdict`].
pub const VERDICT: &str = "x-sandbox-verdict";
/// On a denial: the server's time in milliseconds, if the capability's was wrong.
pub const TIME: &str = "x-sandbox-time";
/// On a denial: the server's verification keys, if the capability's epoch is not among them.
pub const KEYS: &str = "x-sandbox-keys";
