name: publish

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: pages

jobs:
  # One machine, since the table marks a change between versions only on the same processor.
  table:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Make room for three builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: python -m pip install nox uv
      - run: nox -s libraries returnn
      - run: nox -s xla -- --op dropout
      - run: nox -s publish
      - name: Collect the site
        run: |
          mkdir site
          cp -r reports/index.html reports/table.md reports/table.csv reports/results schemas site/
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  deploy:
    needs: table
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
