#!/bin/sh
# Serves the model of CHECKENGINE_BUNDLE or, without one, trains a bundle for CHECKENGINE_MODEL
# first. Interrupted training resumes at the next start. Arguments go to `checkengine vllm serve`,
# and CHECKENGINE_VLLM_ARGS to training too.
set -eu

if [ -z "${CHECKENGINE_BUNDLE:-}" ]; then
    export CHECKENGINE_MODEL="${CHECKENGINE_MODEL:-Qwen/Qwen2.5-7B-Instruct}"
    run="runs/$(printf %s "$CHECKENGINE_MODEL" | tr -c 'A-Za-z0-9_-' _)"
    if [ ! -f "$run/bundle/manifest.json" ]; then
        checkengine train --model "$CHECKENGINE_MODEL" --engine vllm --out "$run"
    fi
    export CHECKENGINE_BUNDLE="$run/bundle"
fi
exec checkengine vllm serve "$@"
