#!/usr/bin/env bash
# Keep a worker going, in the current folder:  nohup bash scripts/loop.sh [arguments of callq process] &
set -u
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if ! callq=$(command -v callq); then
  callq="$checkout/.venv/bin/callq"
  [ -x "$callq" ] || bash "$checkout/scripts/setup.sh" || exit
fi
case " $* " in *" --help "* | *" -h "*) exec "$callq" process --help ;; esac

child=""
stopping=""
trap 'stopping=1; [ -z "$child" ] || kill -TERM "$child" 2>/dev/null' TERM INT

# In the background, because bash holds a signal until a command in the foreground ends.
run() {
  "$@" &
  child=$!
  [ -z "$stopping" ] || kill -TERM "$child"
  # A signal ends the wait, not the child.
  while kill -0 "$child" 2>/dev/null; do wait "$child"; done
  wait "$child"
  status=$?
  child=""
}

while [ -z "$stopping" ]; do
  # A deploy may have pointed a link in this path at a new release.
  cd "$PWD" || true
  run "$callq" process "$@"
  # A mistake in the flags or the settings, or a callq that cannot be run.
  case $status in 2 | 126 | 127) [ -n "$stopping" ] || exit "$status" ;; esac
  [ -n "$stopping" ] || run sleep 1
done
exit 0
