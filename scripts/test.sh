#!/usr/bin/env bash
# Every check: ruff, mypy, import-linter and pytest, which gets any arguments.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash scripts/setup.sh "[dev]"
bash scripts/servers.sh
PATH="$PWD/${VENV:-.venv}/bin:$PATH"

ruff check .
ruff format --check .
mypy
lint-imports --no-logo
# Most tests wait on other processes, so there are more of them at once than there are cores.
pytest -q -rs --numprocesses 4 "$@"
