# Teaches T5 to write dates as 2024-03-09. It needs the extra `huggingface`.

model:
  huggingface: google-t5/t5-small
  task: seq2seq_lm

data:
  train: config/examples/dates.csv # 300 made-up dates
  text: written
  label: iso

num_epochs: 4
lr_params: {initial_lr: 1e-3, warmup_mode: Linear}

sweep: {metric: exact_match}
output_dir: results/seq2seq_lm
