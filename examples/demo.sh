#!/usr/bin/env bash
# Runs the example project on two simulated GPU pools, in a copy that is thrown away afterwards.
source "$(dirname "$0")/replay.sh"
cp -R "$examples/kernels/." .

step 0 "One list, two kinds of GPU. Each gets the entries whose conditions it meets." plan -v
step 0 "Where does a test run, and what keeps it off the rest?" which test_fp8_matmul
step 0 "Run it. One test fails once, and another leaves a server running." run
step 0 "The next plan has estimates, and keeps tests that share a model together." plan
step 0 "On the same files, only what has not passed cleanly runs again." run --reuse-test
step 1 "Which waived tests pass by now? One still crashes, and that costs only itself." run --waived
