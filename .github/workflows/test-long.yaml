name: Long tests

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # The crate's rust-version.
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test-long:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      # The upgrade test builds the previous release from the history.
      - uses: actions/checkout@v4
        with: {persist-credentials: false, fetch-depth: 0}
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Test
        # The lab needs root, and root needs the runner's Rust.
        run: sudo env "PATH=$PATH" "RUSTUP_HOME=$HOME/.rustup" "RUSTUP_TOOLCHAIN=$RUSTUP_TOOLCHAIN" make test-long
      - if: failure()
        run: sudo chown -R "$USER" target
      - if: failure()
        uses: actions/upload-artifact@v4
        with: {name: lab-logs, path: target/lab-logs, if-no-files-found: ignore}
