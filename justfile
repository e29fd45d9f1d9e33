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

# Run the criterion benches; arguments go to criterion
bench *args:
    cargo build --locked --release -p sbx-server
    {{ cargo }} bench --locked -p sbx-perf --bench operations -- {{ args }}

# Build the static `sbx` and `sbx-server` into target/static
dist:
    scripts/dist
