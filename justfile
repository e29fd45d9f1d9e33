# Tests and benches start servers, so Cargo runs each binary through scripts/contained.
cargo := "cargo --config " + quote("target.'cfg(unix)'.runner='" + justfile_directory() + "/scripts/contained'")

_default:
    @just --list --unsorted

# Lint everything and run every test; arguments go to `cargo test`
test *args: lint
    {{ cargo }} test --locked --workspace --no-fail-fast {{ args }}

# rustfmt and clippy on all Rust, ruff on all Python
lint:
    cargo fmt --all --check
    cargo clippy --locked --workspace --all-targets -- -D warnings
    target/tools/bin/ruff check .
    target/tools/bin/ruff format --check .

# Run simulator seeds, such as `just sim --seeds 0..20000 --require-coverage`
sim *args:
    cargo run --locked --release -p sbx-sim -- run {{ args }}

# Turn on each planted bug in turn; passes only if the simulator catches them all
sim-bugs:
    RUSTFLAGS='--cfg tokio_unstable --cfg sbx_planted_bugs' \
        cargo run --locked --profile sim --target-dir target/planted -p sbx-sim -- bugs

# Run the criterion benches; arguments go to criterion
bench *args:
    cargo build --locked --release -p sbx-server
    {{ cargo }} bench --locked -p sbx-perf --bench operations -- {{ args }}

# Build the static `sbx` and `sbx-server` into target/static
dist:
    scripts/dist
