name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The crate's rust-version.
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Lint and test
        # The lab needs root, and root needs the runner's Rust.
        run: sudo env "PATH=$PATH" "RUSTUP_HOME=$HOME/.rustup" "RUSTUP_TOOLCHAIN=$RUSTUP_TOOLCHAIN" make lint test
      - if: failure()
        run: sudo chown -R "$USER" target
      - if: failure()
        uses: actions/upload-artifact@v4
        with: {name: lab-logs, path: target/lab-logs, if-no-files-found: ignore}

  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: make image deb
      - name: Install the package, and run what it installed
        run: |
          sudo dpkg --install target/belay_*.deb
          belay check --offline --config /etc/belay/config.yaml
          belay-keeper --version
      - uses: actions/upload-artifact@v4
        with:
          name: belay-${{ matrix.arch }}
          path: |
            target/belay-image.tar
            target/belay_*.deb
          if-no-files-found: error
