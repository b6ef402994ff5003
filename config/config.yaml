# The demo: a small vision transformer on 8x8 handwritten digits, with two optimizers at two learning rates.
# LAMB also runs under three parallel layouts.
# It is used only when no --configfile is given. ortsweep's config/README.md lists every key.

model:
  factory: ortsweep.models.vit:vit
  args: {patch: 4, width: 64, layers: 2, heads: 4, dropout: 0.1}

data:
  train: sklearn:digits
  validation_fraction: 0.15 # chooses the winner
  test_fraction: 0.2

global_batch_size: 64
num_updates: 1200

training_optimizer_name: Lamb
optimizer: {lambda: 0.01}
lr_params: {initial_lr: 3e-3, warmup_mode: Cosine, warmup_ratio: 0.1}

evaluation_period: 200
checkpoints_dir: results/checkpoints
checkpoint_period: 200
max_num_checkpoints: 3
retention: {keep_last: 1, keep_best: 1}
log_dir: results/tensorboard

sharding: {communication_backend: gloo}

sweep:
  trials:
    - {training_optimizer_name: Adam, lr_params.initial_lr: 1e-2}
    - {training_optimizer_name: Adam}
    - {lr_params.initial_lr: 1e-2}
    - {}
    - {data_parallel_size: 2, deepspeed_zero.stage: 1}
    - {horizontal_parallel_size: 2}
    - {pipeline_parallel_size: 2, batch_size: 32}
  metric: accuracy
