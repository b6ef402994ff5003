# Fine-tunes the pretrained DistilGPT2 (82M weights) on Shakespeare. It needs the extra `huggingface`.
# With a local copy of the text, add: --config 'data={train: path/to/input.txt}'

model:
  huggingface: distilbert/distilgpt2
  task: causal_lm

data:
  # Tiny Shakespeare, from Andrej Karpathy's char-rnn (MIT licence).
  train: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
  context: 64 # tokens of the model's own tokenizer
  test_fraction: 0.01

batch_size: 4
num_updates: 60

optimizer: {lambda: 0.01}
lr_params: {initial_lr: 2e-4, warmup_mode: Linear, warmup_ratio: 0.1}

output_dir: results/distilgpt2
