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
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Point the host name at loopback, where the test cluster listens
        run: sudo sh -c 'printf "127.0.0.1 %s\n%s\n" "$(hostname -s)" "$(cat /etc/hosts)" > /etc/hosts'
      - run: .ci/run
