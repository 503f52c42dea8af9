name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    # Debian, since the newer SLURM comes from its mirror. --init collects the processes that tests orphan.
    container:
      image: debian:bookworm
      options: --init --shm-size=2g
    timeout-minutes: 45
    steps:
      - name: Install git, without which the checkout has no history
        run: apt-get update -qq && apt-get install -y -qq --no-install-recommends git ca-certificates
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/formats runs the released commit
      - name: Point the host name at loopback, where the test cluster listens
        run: printf "127.0.0.1 %s\n%s\n" "$(hostname -s)" "$(cat /etc/hosts)" > /etc/hosts
      - run: .ci/run
