name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    # Debian and root, so that the script installs the servers itself.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test.sh
