# Adam against LAMB on Fashion-MNIST, from 64 to 16,384 samples in a batch. Every trial sees the data equally often.
# Debian and Ubuntu have the files: apt-get install dataset-fashion-mnist

model:
  factory: ortsweep.models.cnn:cnn
  args: {channels: [16, 32], dropout: 0.1}

data:
  # The labels' files are found by their names.
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  validation_fraction: 0.1
  standardize: true

batch_size: 64 # larger batches are accumulated, so that BatchNorm sees the same in all
num_epochs: 6

optimizer: {lambda: 0.01}
lr_params: {warmup_mode: Linear, warmup_ratio: 0.2}

output_dir: results/fashion_mnist

sweep:
  # The large batches are sensitive to the learning rate, so each gets two.
  trials:
    - {training_optimizer_name: Adam, global_batch_size: 64, lr_params.initial_lr: 3e-3}
    - {training_optimizer_name: Adam, global_batch_size: 512, lr_params.initial_lr: 1e-2}
    - {training_optimizer_name: Adam, global_batch_size: 4096, lr_params.initial_lr: 1e-2}
    - {training_optimizer_name: Adam, global_batch_size: 4096, lr_params.initial_lr: 3e-2}
    - {training_optimizer_name: Adam, global_batch_size: 16384, lr_params.initial_lr: 3e-3}
    - {training_optimizer_name: Adam, global_batch_size: 16384, lr_params.initial_lr: 1e-2}
    - {training_optimizer_name: Lamb, global_batch_size: 64, lr_params.initial_lr: 1e-2}
    - {training_optimizer_name: Lamb, global_batch_size: 512, lr_params.initial_lr: 3e-2}
    - {training_optimizer_name: Lamb, global_batch_size: 4096, lr_params.initial_lr: 2e-2}
    - {training_optimizer_name: Lamb, global_batch_size: 4096, lr_params.initial_lr: 5e-2}
    - {training_optimizer_name: Lamb, global_batch_size: 16384, lr_params.initial_lr: 2e-2}
    - {training_optimizer_name: Lamb, global_batch_size: 16384, lr_params.initial_lr: 5e-2}
  metric: accuracy
