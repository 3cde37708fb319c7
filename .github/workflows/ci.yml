name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/setup-go@v6
        with:
          go-version: stable
          cache: false # it looks for a go.mod at the root
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - run: docker build --tag inference-sim .
      - name: Serve a request from a read-only root
        run: |
          docker run --detach --name sim --read-only --cap-drop ALL --publish 127.0.0.1:8000:8000 \
            inference-sim --model demo
          curl --fail --silent --show-error --retry 30 --retry-delay 1 --retry-all-errors 127.0.0.1:8000/health/ready
          curl --fail --silent --show-error --json '{"prompt": "Hello"}' 127.0.0.1:8000/v1/completions
          docker stop sim
          test "$(docker wait sim)" = 0
      - if: failure()
        run: docker logs sim
