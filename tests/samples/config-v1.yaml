version: 1
listen: 127.0.0.1:9000
api_keys: [sesame]
max_loaded: 2
limits: {queue: 64, warm_cache: 2GiB}
models:
  qwen:
    model: hf:owner/repo:Q4_K_M
    context: 128k
    fit_target: 1536,1024
    args: -fa on -np 2
    env: {CUDA_VISIBLE_DEVICES: 0}
    modes:
      review: {thinking: true, temperature: 0.4}
aliases:
  fast: {model: qwen, mode: instruct, priority: high, max_tokens: 512}
