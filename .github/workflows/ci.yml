name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    # The image has make, g++, git and sudo.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/micromamba/micromamba
          init-shell: none
          post-cleanup: none
      # torch's default build brings gigabytes of CUDA. .ci/run keeps the one that it finds in .venv.
      - name: Install the CPU build of the torch that .ci/run pins
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --quiet --index-url https://download.pytorch.org/whl/cpu --no-deps \
            "$(grep -om1 'torch==[0-9.]*' .ci/run)"
      - name: Run every check
        run: PATH="$RUNNER_TEMP/micromamba:$PATH" .ci/run
      - name: Once a week, run whole what each commit samples, and try the newest releases of other projects' kernels
        if: github.event_name == 'schedule'
        run: |
          export PATH="$PWD/.venv/bin:$RUNNER_TEMP/micromamba:$PATH"
          .ci/check-sanitizers full
          .ci/check-faults full
          .ci/check-upstream full
          .ci/check-upstream --newest
          .ci/check-newest-triton triton

  # pyproject.toml has cibuildwheel's settings. Each wheel must pass the quick tier in the image that built it.
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install 'cibuildwheel==4.4.*'
      - run: cibuildwheel --archs ${{ matrix.arch }} --output-dir wheelhouse
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
