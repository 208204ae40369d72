name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Dependencies change even when the code does not.

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { command: test, python: "3.11" }
          - { command: test, python: "3.13" }
          - { command: oldest, python: "3.11" }
          - { command: lint, python: "3.11" }
          - { command: package, python: "3.13" }
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # `package` clones the checkout.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python ci/run.py ${{ matrix.command }}
