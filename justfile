set positional-arguments

# Tests and benches start servers, so Cargo runs each binary through scripts/contained.
cargo := "cargo --config " + quote("target.'cfg(unix)'.runner='" + justfile_directory() + "/scripts/contained'")

_default:
    @just --list --unsorted

# Lint everything and run every test, or with arguments only those Rust tests
test *args: lint
    @just test-rust "$@"
    @[ $# != 0 ] || just test-python

# The Rust tests; arguments go to `cargo test`
test-rust *args:
    {{ cargo }} test --locked --workspace --no-fail-fast "$@"

# The stock client, the hf backend and the bootstrap; arguments go to pytest
test-python *args: (dist "sbx-server")
    cargo test --locked --workspace --no-run --quiet
    scripts/contained target/tools/bin/python -B -m pytest compat-tests "$@"

# rustfmt and clippy on all Rust, ruff on all Python, mypy on the Inspect provider
lint:
    cargo fmt --all --check
    cargo clippy --locked --workspace --all-targets -- -D warnings
    target/tools/bin/ruff check .
    target/tools/bin/ruff format --check .
    target/tools/bin/mypy --strict --cache-dir target/mypy inspect-sbx/inspect_sbx

# Run simulator seeds, such as `just sim --seeds 0..20000 --require-coverage`
sim *args:
    cargo run --locked --release -p sbx-sim -- run {{ args }}

# Turn on each planted bug in turn; passes only if the simulator catches them all
sim-bugs *args:
    RUSTFLAGS='--cfg tokio_unstable --cfg sbx_planted_bugs' \
        cargo run --locked --profile sim --target-dir target/planted -p sbx-sim -- bugs "$@"

# Prove the isolation guarantees where this stands, as root; arguments go to sbx-isolation
isolation *args: (dist "sbx-isolation")
    target/static/sbx-isolation "$@"

# The same in a job on Hugging Face Jobs, which is billed
isolation-hf *args: (dist "sbx-isolation")
    cargo build --locked --release -p sbx-cli
    scripts/isolation-hf target/release/sbx target/static/sbx-isolation "$@"

# Take each layer of confinement away in turn; passes only if a probe notices each
isolation-layers:
    RUSTFLAGS='--cfg tokio_unstable --cfg sbx_planted_bugs' \
        cargo build --locked --profile sim --target-dir target/planted -p sbx-isolation
    scripts/contained scripts/isolation-layers target/planted/sim/sbx-isolation

# Time every operation, dedicated against pooled, into target/bench.html; arguments go to criterion
bench *args: (dist "sbx-server" "sbx")
    CRITERION_HOME="$PWD/target/criterion" {{ cargo }} bench --locked -p sbx-perf --bench operations -- "$@"

# Time the same work on our server and on another one's binary; further arguments pick rows
compare path *rows: (dist "sbx-server")
    other=$(cd {{ quote(invocation_directory()) }} && realpath -e -- "$1") && shift && \
        {{ cargo }} bench --locked -p sbx-perf --bench compare -- "$other" "$@"

# Measure density, leaks, large sizes and a slow network; arguments pick parts
scale *parts: (dist "sbx-server" "sbx")
    {{ cargo }} bench --locked -p sbx-perf --bench scale -- "$@"

# Build static programs into target/static; with none named, all of them and their archive
dist *programs:
    scripts/dist {{ if programs == "" { "sbx-server sbx sbx-isolation" } else { programs } }}
    @[ $# != 0 ] || scripts/archive target/static target/static

# Upload the server to a public model repository, and print the variables that select it
publish repo: (dist "sbx-server")
    @scripts/publish "$1"

# Try the live service with two billed jobs, such as `just smoke-hf --server official`
smoke-hf *flags:
    cargo build --locked --release -p sbx-cli
    scripts/smoke-hf target/release/sbx "$@"
