# Teaches SmolLM2-135M-Instruct to confirm an order of drinks, and not to apologize or ramble, through DPO.
# It needs the extra `huggingface`.

model:
  huggingface: HuggingFaceTB/SmolLM2-135M-Instruct
  task: causal_lm

data:
  train: config/examples/preferences.jsonl # 160 made-up pairs

loss: dpo
lora: {}

output_dir: results/preferences
