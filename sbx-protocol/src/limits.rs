//! Every bound that the server enforces. `docs/limits.md` says what happens past each one.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

pub const HEADER_BYTES: usize = 64 * KIB;
pub const EXEC_BODY_BYTES: usize = 16 * MIB;
/// Any JSON body other than an exec's.
pub const JSON_BODY_BYTES: usize = MIB;
pub const STDIN_PIECE_BYTES: usize = MIB;
pub const SANDBOX_ENV_BYTES: usize = 64 * KIB;
pub const TAG_BYTES: usize = KIB;
pub const PATH_BYTES: usize = 4095;

pub const DEFAULT_CONNECTIONS: usize = 512;
/// How long a connection may take to send the head of its next request.
pub const CONNECTION_IDLE: Duration = Duration::from_secs(75);
/// How long a request body may stall.
pub const BODY_STALL: Duration = Duration::from_secs(60);
pub const PING_INTERVAL: Duration = Duration::from_secs(15);

pub const RUNNING_COMMANDS: usize = 1024;
pub const FINISHED_COMMANDS: usize = 256;
pub const DEFAULT_LOG_BYTES: u32 = 1 << 20;
/// The most output of one command that can be kept, or be unacknowledged.
pub const LOG_BYTES: u32 = 16 << 20;
/// The logs of a sandbox's finished commands, together.
pub const FINISHED_LOG_BYTES: usize = 32 * MIB;
pub const RESUME_SECS: u32 = 3600;
/// Of one command's input, whose places are remembered.
pub const WRITERS: usize = 256;
/// Ten years: far above any job's life, far below where time arithmetic overflows.
pub const DURATION_SECS: u64 = 10 * 365 * 86_400;

pub const KEY_BYTES: usize = 255;
/// How long a key is remembered after its create has answered or its command has ended.
pub const KEY_WINDOW: Duration = Duration::from_secs(300);
/// More than a sandbox or a host can start within the window.
pub const KEYS: usize = 1_000_000;
/// The output of a finished command that is kept for a repeated request, and of how many commands.
pub const REPLAY_BYTES: usize = 64 * KIB;
pub const REPLAYS: usize = 256;
pub const CAPABILITY_LIFE: Duration = Duration::from_secs(120);
pub const CLOCK_SKEW: Duration = Duration::from_secs(15);
pub const VERIFICATION_KEYS: usize = 16;
/// A manifest, which is mostly keys.
pub const MANIFEST_BYTES: usize = 128 * MIB;
pub const LABELS: usize = 64;

pub const DEFAULT_LIST_PAGE: usize = 10_000;
pub const LIST_PAGE: usize = 50_000;
pub const OPEN_UPLOADS: usize = 64;
pub const UPLOAD_IDLE: Duration = Duration::from_secs(300);

pub const DEFAULT_CAPACITY: u32 = 64;
/// A sandbox takes two of the 45,000 uids that a host may use.
pub const CAPACITY: u32 = 20_000;
pub const DEFAULT_MAX_PROCS: u32 = 256;
pub const MAX_PROCS: u32 = 4096;
pub const DEFAULT_MAX_MEM_MB: u32 = 2048;
pub const MAX_MEM_MB: u32 = 1_048_576;
pub const DEFAULT_MAX_DISK_MB: u32 = 8192;
pub const MAX_DISK_MB: u32 = 16 * 1_048_576;
/// Both as written and once names are resolved.
pub const NETWORK_RULES: usize = 1024;
