#!/usr/bin/env bash
# Runs the example project on two simulated GPU pools, in a copy that is thrown away afterwards.
set -euo pipefail

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R "$(dirname "$0")/kernels/." "$copy"
cd "$copy"
git init --quiet
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # the example needs none of those for testyard's own tests

# step STATUS TITLE ARGUMENT...
step() {
    local expected=$1 status=0
    printf '\n# %s\n$ testyard %s\n' "$2" "${*:3}"
    testyard "${@:3}" 2>&1 || status=$?
    if ((status != expected)); then
        echo "demo: expected exit status $expected, got $status" >&2
        exit 1
    fi
}

step 0 "One list, two kinds of GPU. Each gets the entries whose conditions it meets." plan -v
step 0 "Where does a test run, and what keeps it off the rest?" which test_fp8_matmul
step 0 "Run it. One test fails once, and another leaves a server running." run
step 0 "The next plan has estimates, and keeps tests that share a model together." plan
step 0 "On the same files, only what has not passed cleanly runs again." run --reuse-test
step 1 "Which waived tests pass by now? One still crashes, and that costs only itself." run --waived
