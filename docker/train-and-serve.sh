#!/bin/sh
# Serves CHECKENGINE_MODEL, after training its bundle if there is none. Interrupted training
# resumes at the next start. Arguments go to `checkengine serve`.
set -eu

if [ -z "${CHECKENGINE_BUNDLE:-}" ]; then
    run="runs/$(printf %s "$CHECKENGINE_MODEL" | tr -c 'A-Za-z0-9_-' _)"
    if [ ! -f "$run/bundle/manifest.json" ]; then
        checkengine train --model "$CHECKENGINE_MODEL" --engine "$CHECKENGINE_ENGINE" --out "$run"
    fi
    export CHECKENGINE_BUNDLE="$run/bundle"
fi
exec checkengine serve "$@"
