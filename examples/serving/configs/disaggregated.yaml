metadata:
  model_name: toy
  supported_gpus: [H100]
hardware:
  gpus_per_node: 2
  num_ctx_servers: 1
  num_gen_servers: 1
benchmark:
  concurrency_list: '4'
  multi_round: 1
  input_length: 100
  output_length: 20
worker_config:
  ctx:
    tensor_parallel_size: 2
    max_batch_size: 8
  gen:
    tensor_parallel_size: 2
    max_batch_size: 8
    print_iter_log: true
