name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # Pools need Landlock ABI 6, so Linux 6.12. The tests fail on an older kernel; they do not skip.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component rustfmt,clippy
          rustup default 1.95
      - name: Allow user namespaces, which every local job has
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install what the tests need
        run: scripts/setup
      - run: just test
