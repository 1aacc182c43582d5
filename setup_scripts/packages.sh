#!/bin/sh
# Installs the packages that PYTHON lacks into WORKDIR, and links ./packages to them.
# It needs no root, and changes nothing outside WORKDIR. torch is always the node's own.
# Usage: packages.sh PYTHON WORKDIR WHEELHOUSE_OR_EMPTY MODULE=PACKAGE...
set -eu
python=$1
store=$2/packages-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
wheels=$3
shift 3
mkdir -p "$store"
ln -sfn "$store" packages || [ -L packages ] # two of these may run at once

missing=$(PYTHONPATH=$store${PYTHONPATH:+:$PYTHONPATH} "$python" -c '
import importlib.util, sys
for module, package in (word.split("=", 1) for word in sys.argv[1:]):
    if not importlib.util.find_spec(module):
        print(package)' "$@")

for package in $missing; do
  # Hosts may share this folder, so each installs on its own and then moves the result in.
  draft=$(mktemp -d "$store/.draft-XXXXXX")
  trap 'rm -rf "$draft"' EXIT
  set -- --quiet --no-cache-dir --disable-pip-version-check --only-binary :all: --target "$draft"
  [ -z "$wheels" ] || set -- "$@" --no-index --find-links "$wheels"
  # Only boto3 needs its dependencies. The others' would shadow the node's own NumPy and torch.
  [ "$package" = boto3 ] || set -- "$@" --no-deps
  "$python" -m pip install "$@" "$package"
  for part in "$draft"/*; do
    target=$store/$(basename "$part")
    [ -e "$target" ] || mv -T "$part" "$target" || [ -e "$target" ]
  done
  rm -rf "$draft"
done
