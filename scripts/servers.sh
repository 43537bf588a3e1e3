#!/usr/bin/env bash
# Install the servers that the tests start, as root on Debian. Elsewhere, name the ones whose tests will be skipped.
set -euo pipefail
PATH="$PATH:/usr/sbin"
missing=()

need() {
  command -v "$1" >/dev/null || missing+=("$2")
}
need redis-server redis-server
need mariadbd mariadb-server
need beanstalkd beanstalkd
need chromium chromium
compgen -G "/usr/lib/postgresql/*/bin/initdb" >/dev/null || need initdb postgresql

# Only conda-forge has Valkey, and not for every processor.
valkey="$(dirname "${BASH_SOURCE[0]}")/../.venv-valkey"
if ! command -v valkey-server >/dev/null && [ ! -d "$valkey/bin" ]; then
  micromamba create -y -q -p "$valkey" -c conda-forge valkey-server >/dev/null 2>&1 ||
    echo "valkey-server cannot be had here, so its tests are skipped." >&2
fi

[ ${#missing[@]} -gt 0 ] || exit 0
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  echo "Installing ${missing[*]}" >&2
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
else
  echo "Not installed, so their tests are skipped (and fail if CI is set): ${missing[*]}" >&2
fi
