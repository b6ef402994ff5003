# Teaches MiniLM to find people, places and days in sentences about travel. It needs the extra `huggingface`.

model:
  huggingface: sentence-transformers/all-MiniLM-L6-v2
  task: token_classification

data:
  train: config/examples/trips.conll # 200 made-up sentences

num_epochs: 3
lr_params: {initial_lr: 3e-4}

sweep: {metric: entity_f1}
output_dir: results/token_classification
