# A small model that runs anywhere, to try the gateway. `llama-gateway init` picks a real one.
# Download: 1.3 GB
version: 1

models:
  starter:
    model: hf:unsloth/Qwen3.5-2B-MTP-GGUF/Qwen3.5-2B-Q4_K_M.gguf
    mtp: off  # Drafting is reported to slow models under 3B.
    # If the hub will not serve this file, SmolLM2-135M-Instruct stands in until the next start.
    starter_fallback: true

aliases:
  # Short checks that must not wait: they pause a longer reply, which then goes on.
  fast: {model: starter, mode: instruct, priority: high, max_tokens: 512, temperature: 0.2}
  # Batch work, such as indexing: it gives way to everything else.
  background: {model: starter, mode: instruct, priority: low}
  # Suggestions in an editor.
  autocomplete: {model: starter, mode: instruct, priority: high, max_tokens: 128}
