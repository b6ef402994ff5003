# Teaches SmolLM2-135M-Instruct to answer an order of drinks with JSON, through LoRA. It needs the extra `huggingface`.

model:
  huggingface: HuggingFaceTB/SmolLM2-135M-Instruct
  task: causal_lm

data:
  train: config/examples/orders.jsonl # 200 made-up conversations

lora: {rank: 8}
lr_params: {initial_lr: 1e-3, warmup_mode: Linear, warmup_ratio: 0.1}

output_dir: results/orders
