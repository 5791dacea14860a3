# What each family's model card recommends, by GGUF architecture.
# Zeros are spelled out because the engine's own defaults differ: its min_p is 0.05.

qwen3.6-moe:
  architectures: [qwen35moe]
  modes:
    thinking: {temperature: 1.0, top_p: 0.95, top_k: 20, min_p: 0, presence_penalty: 1.5, repeat_penalty: 1.0}
    coding: &qwen_coding
      {temperature: 0.6, top_p: 0.95, top_k: 20, min_p: 0, presence_penalty: 0, repeat_penalty: 1.0}
    instruct: &qwen_instruct
      {temperature: 0.7, top_p: 0.8, top_k: 20, min_p: 0, presence_penalty: 1.5, repeat_penalty: 1.0}

qwen3.6-dense:
  architectures: [qwen35]
  modes:
    thinking: {temperature: 1.0, top_p: 0.95, top_k: 20, min_p: 0, presence_penalty: 0, repeat_penalty: 1.0}
    coding: *qwen_coding
    instruct: *qwen_instruct

gemma-4:
  architectures: [gemma4]
  modes:
    thinking: &gemma {temperature: 1.0, top_p: 0.95, top_k: 64}
    coding: *gemma
    instruct: *gemma

gpt-oss:
  architectures: [gpt-oss]
  # It has no off switch, so its least effort stands in for one.
  efforts: [low, medium, high]
  modes:
    thinking: &gpt_oss {temperature: 1.0, top_p: 1.0}
    coding: *gpt_oss
    instruct: {temperature: 1.0, top_p: 1.0, chat_template_kwargs: {reasoning_effort: low}}
