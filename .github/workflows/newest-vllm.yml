name: Newest vLLM

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - name: Test the newest release on the index
        shell: bash
        run: |
          newest="$(pip index versions --ignore-requires-python vllm | sed -n '1s/^vllm (\(.*\))$/\1/p')"
          echo "Testing vLLM ${newest:?}" >> "$GITHUB_STEP_SUMMARY"
          # pyproject.toml allows only the releases that are supported already.
          echo "vllm==$newest" >> requirements/overrides.txt
          make contract VLLM_VERSIONS="$newest"
