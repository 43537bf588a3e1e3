#!/usr/bin/env bash
# Run examples/indexer on SQLite, in a scratch folder.
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bash "$checkout/scripts/setup.sh"
PATH="$checkout/.venv/bin:$PATH"

# The demo must not reach a store of yours.
unset REDIS_URL "${!CALLQ_@}"
cd "$(mktemp -d "${TMPDIR:-/tmp}/callq-demo.XXXX")"
cp "$checkout"/examples/indexer/*.py .
touch callq.toml

runs=$(python push.py)
callq process --delay=100 --limit "$runs"
echo
callq status
echo
echo "To look around: cd $PWD && $checkout/.venv/bin/callq jobs"
