#!/usr/bin/env bash
# Installs the committed project outside the checkout, from a wheel and from a git URL. The dry run
# must work with the base install, and the demo with the `train` extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export IMAGENET18_HOME=$scratch/state AWS_EC2_METADATA_DISABLED=true

python3 -m venv env
env/bin/pip wheel --quiet --no-deps "git+file://$root"
# Older pips refuse a named requirement whose git URL has no host.
sources=("file://$(echo "$scratch"/*.whl)" "git+file://localhost$root")
for extra in '' '[train]'; do
  for source in "${sources[@]}"; do
    env/bin/pip uninstall --quiet --yes imagenet18
    env/bin/pip install --quiet "imagenet18$extra @ $source"
    echo "== imagenet18$extra from $source"
    if [ -z "$extra" ]; then
      env/bin/imagenet18 launch --dry-run | tail -n 1
      env/bin/imagenet18 launch --provider local 2>&1 | grep "\`train\` extra" || [ "${PIPESTATUS[1]}" = 0 ]
    else
      env/bin/imagenet18 launch --provider local --machines 2 --data demo 2>/dev/null
    fi
  done
done
