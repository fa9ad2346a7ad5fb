metadata:
  model_name: toy
  supported_gpus: [H100]
hardware:
  gpus_per_node: 4
server_configs:
  - name: tp4
    tensor_parallel_size: 4
    max_batch_size: 8
    client_configs:
      - name: con4
        concurrency: 4
        iterations: 2
        isl: 100
        osl: 28
