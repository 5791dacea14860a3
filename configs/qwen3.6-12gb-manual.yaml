# Qwen3.6-35B-A3B on a 12 GB card with 32 GB of RAM, for builds that have no --fit.
# Its author reports 80.8 tok/s on an RTX 4070; this project has not measured that.
# Download: 22.85 GB
version: 1

models:
  qwen:
    model: hf:unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_XL
    context: 131072
    mtp: 2  # Draft length. At 6 or more, acceptance falls faster than speed rises.
    # The experts of 36 of the 40 layers stay in RAM. Lower is faster, if it fits; the gateway
    # raises it by itself when memory runs out.
    args: -fa on -ngl 99 --n-cpu-moe 36

aliases:
  # Short checks that must not wait: they pause a longer reply, which then goes on.
  fast: {model: qwen, mode: instruct, priority: high, max_tokens: 512, temperature: 0.2}
  # Batch work, such as indexing: it gives way to everything else.
  background: {model: qwen, mode: instruct, priority: low}
  # Suggestions in an editor.
  autocomplete: {model: qwen, mode: instruct, priority: high, max_tokens: 128}
