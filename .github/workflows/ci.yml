name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: bash .ci/run

  # The whole suite on the wheel that the image ships. It is too slow to share an hour with .ci/run.
  official:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make test ENGINE=official

  # The Makefile lists the supported releases of vLLM and the Pythons to test them on.
  supported:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      matrix: ${{ steps.read.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        shell: bash
        run: |
          words() { make --silent --eval "show: ; @echo \$($1)" show | jq --raw-input 'split(" ")'; }
          matrix="$(jq --null-input --compact-output '{python: $python, vllm: $vllm}' \
            --argjson python "$(words CONTRACT_PYTHONS)" --argjson vllm "$(words VLLM_VERSIONS)")"
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  contract:
    needs: supported
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.supported.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: make contract CONTRACT_PYTHONS=${{ matrix.python }} VLLM_VERSIONS=${{ matrix.vllm }}
