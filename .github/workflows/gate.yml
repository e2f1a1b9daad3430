name: gate

on: pull_request

permissions:
  contents: read

jobs:
  lint-and-tests:
    runs-on: ubuntu-latest # it has Chrome, which the page's tests need
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install nox
      - run: nox -s lint tests

  gate:
    runs-on: ubuntu-latest
    env:
      BASE_COMMIT: ${{ github.sha }}^1 # what the pull request is merged into; the event's base may be older
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: python -m pip install nox

      # Both runs are on this machine and share one torch, so only the code differs.
      - name: Run BASE
        run: |
          git checkout --quiet "$BASE_COMMIT"
          nox -s conformance -- --no-advice --out "$RUNNER_TEMP/base" || echo "BASE exited with $?"
          git checkout --quiet --force "$GITHUB_SHA"
      - name: Run NEW
        run: nox -s conformance -- --out "$RUNNER_TEMP/new"

      - name: Compare them
        if: ${{ !cancelled() }}
        run: |
          # An approval holds only for the pull request that writes it.
          allow=()
          if [ -f conformance_allow.yaml ]; then
            git show "$BASE_COMMIT:conformance_allow.yaml" > "$RUNNER_TEMP/spent.yaml" 2> /dev/null || true
            allow=(--allow conformance_allow.yaml --spent "$RUNNER_TEMP/spent.yaml")
          fi
          nox -s gate -- "$RUNNER_TEMP/base" "$RUNNER_TEMP/new" "${allow[@]}" --junitxml "$RUNNER_TEMP/new/gate.xml"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: conformance
          path: ${{ runner.temp }}/new
