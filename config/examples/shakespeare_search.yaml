# Successive halving over 16 settings for the GPT of shakespeare.yaml.
# With a local copy of the text, add: --config 'data={train: path/to/input.txt}'

model:
  factory: ortsweep.models.gpt:gpt
  args: {layers: 4, heads: 4, width: 128, bias: false}

data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn (MIT licence).
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  context: 64
  stride: 16
  validation_fraction: 0.05
  test_fraction: 0.1

batch_size: 12
num_updates: 2000

training_optimizer_name: Adam
optimizer: {beta: 0.99}
lr_params: {warmup_mode: Linear, warmup_ratio: 0.05}

sweep:
  sample:
    count: 16
    space:
      lr_params.initial_lr: {log_uniform: [5e-4, 1e-2]}
      optimizer.alpha: {choice: [0.8, 0.9]}
      optimizer.lambda: {log_uniform: [0.02, 0.3]}
  halving: {stops: [0.2, 0.6], keep: 0.25}

output_dir: results/shakespeare_search
