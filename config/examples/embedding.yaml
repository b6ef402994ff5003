# Teaches MiniLM to find a shop's abbreviated catalogue entry for a search. It needs the extra `huggingface`.

model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2
  task: embedding

data:
  train: config/examples/catalogue.csv # 500 made-up searches, each with its entry and a wrong one that is nearly right
  test_fraction: 0.2

global_batch_size: 32
num_epochs: 4
lr_params: {initial_lr: 1e-4, warmup_mode: Linear, warmup_ratio: 0.1}

sweep: {metric: mrr}
output_dir: results/embedding
