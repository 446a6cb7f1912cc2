name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

jobs:
  # This job installs nothing beforehand, so it also shows that a machine with only Rust can run the tests.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/beamsight
          key: test-${{ hashFiles('vm-images/*', 'Cargo.lock') }}
      - run: .ci/run

  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4, 5, 6]
    steps:
      - uses: actions/checkout@v4
      # Optional: it saves building harness/conda-tool.
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/beamsight
          key: matrix-${{ matrix.shard }}-${{ hashFiles('vm-images/*', 'Cargo.lock') }}
      - run: cargo xtask matrix --full --shard ${{ matrix.shard }}/6
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: matrix-${{ matrix.shard }}
          path: target/matrix

  new-release:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      # Optional: it saves building harness/conda-tool.
      - uses: mamba-org/setup-micromamba@v2
      - run: cargo xtask offsets --check-releases
