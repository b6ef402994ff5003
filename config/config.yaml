# The demo: a small vision transformer on 8x8 handwritten digits, with two optimizers at two learning rates.
# It is used only when no --configfile is given. README.md in this folder lists every key.

model:
  factory: ortsweep.models.vit:vit
  args: {patch: 4, width: 64, layers: 2, heads: 4, dropout: 0.1}

data:
  train: sklearn:digits
  test_fraction: 0.2

global_batch_size: 64
num_updates: 1200

optimizer: {lambda: 0.01}
lr_params: {warmup_mode: Cosine, warmup_ratio: 0.1}

evaluation_period: 100
checkpoints_dir: results/checkpoints
checkpoint_period: 200
max_num_checkpoints: 3
retention: {keep_last: 1, keep_best: 1}
log_dir: results/tensorboard

sweep:
  grid:
    training_optimizer_name: [Lamb, Adam]
    lr_params.initial_lr: [3e-3, 1e-2]
  metric: accuracy
