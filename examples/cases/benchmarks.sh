#!/usr/bin/env bash
# After TensorRT-LLM PR 11742: benchmarks run from a wheel, and a new config has two slips.
source "$(dirname "$0")/../replay.sh"
cp -R "$examples/serving/." .
commit "Begin"

step 0 "What would a case hold, and what would it use?" perf plan configs/disaggregated.yaml
step 0 "Build one wheel, install that one, and measure a real server." \
    perf submit configs/aggregated.yaml --install-mode wheel --build-wheel

write configs/new.yaml <<'END'
metadata: {model_name: toy, supported_gpus: [H100]}
hardware: {gpus_per_node: 4}
server_configs:
  - name: small
    tensor_parallel_size: 4
    max_batch_size: 8
    max_batch_size: 16
    kv_cache_config: {dtype: fp8, enable_block_reuse: false}
    client_configs: [{name: con4, concurrency: 4}]
  - name: large
    tensor_parallel_size: 4
    max_batch_size: 64
    kv_cache_config: {dtype: fp8}
    client_configs: [{name: con32, concurrency: 32}]
END
step 1 "A new config repeats one key, and lacks another." check --only perf
said "duplicate-key"
said "missing-setting"
