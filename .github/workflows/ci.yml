name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    container: python:3.14-bookworm  # .ci/run installs Debian's packages
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
