# Each base is planned as it is, and once with each of its changes. ids.json holds what the release made of them.
# A base with `like` starts from that base's config. A change replaces the value of its dotted key.

factory:
  config:
    model: {factory: "ortsweep.models.mlp:mlp"}
    data: {train: train.csv}
    batch_size: 8
    num_updates: 12
  changes: &of_any_model
    - model_name: mine
    - loss: mse
    - loss: l1
    - loss: bce_with_logits
    - loss: model
    - weights_to_train: ["b*", "a*"]
    - weights_to_train: ["a*", "b*", "a*"]
    - weights_not_to_train: ["b*", "a*"]
    - data.train: other.csv
    - data.test_fraction: 0.25
    - data.sha256: &checksum abababababababababababababababababababababababababababababababab
    - input_name_map: {features: x.1}
    - shuffle_data: false
    - seed: 3
    - batch_size: 4
    - num_updates: 24
    - use_mixed_precision: true
    - data_parallel_size: 2
    - horizontal_parallel_size: 2
    - pipeline_parallel_size: 2
    - output_dir: elsewhere

onnx:
  config: {model_path: model.onnx, data: {train: train.csv}, batch_size: 8, num_updates: 12}
  changes: *of_any_model

onnx file:
  like: onnx
  changes:
    - model_path: other.onnx
    - model_path: ./model.onnx

plain:
  like: factory
  changes:
    - model.factory: "ortsweep.models.cnn:cnn"
    - model.factory: "model.py:make"
    - model.args: {hidden: [4, 2], dropout: 0.1}
    - model.args: {dropout: 0.1, hidden: [4, 2]}
    - model.args: {scale: 1e-3, name: größe, nested: {flag: true, none: null}}
    - gradient_accumulation_steps: 2
    - global_batch_size: 32
    - training_optimizer_name: Adam
    - training_optimizer_name: LambOptimizer
    - training_optimizer_name: sgdoptimizer
    - optimizer.max_norm: 2
    - lr_params.initial_lr: 3e-5
    - lr_params.initial_lr: 1
    - lr_params.initial_lr: 1000000
    - lr_params.warmup_mode: Constant
    - lr_params.warmup_mode: Linear
    - lr_params.warmup_mode: Poly
    - lr_params.feed_name: Rate
    - sharding.learning_rate: 3e-5
    - loss_scale: 128
    - device: cpu
    - device: cuda
    - gpu_mem_limit_in_gb: 4
    - checkpoint_to_load_path: checkpoint_4
    - retention.keep_last: 2
    - retention.keep_best: 2
    - retention.keep_trials: 2
    - evaluation_period: 4
    - log_dir: board
    - is_perf_test: true
    - sweep.grid: {lr_params.initial_lr: [0.1, 0.2], model.args.dropout: [0, 0.5]}
    - sweep.trials: [{}, {training_optimizer_name: Lamb, optimizer.ratio_max: 5}]
    - sweep.seeds: [0, 1]
    - sweep.metric: accuracy
    - sweep.direction: max
    - sweep.max_trials: 10
    # These are switched off by another key, and only warned of.
    - use_nccl: true
    - sharding.communication_backend: mpi
    - sharding.minimum_parameter_group_size: 64
    - pipeline_partition_cut_list: [[hidden]]
    - lr_params.warmup_ratio: 0.25
    - lr_params.min_lr: 0.001
    - perf_test_updates: 8
    - early_stopping.min_delta: 0.01

table:
  like: factory
  changes:
    - data.train: "*.csv"
    - data.train: train.parquet
    - data.train: train.jsonl
    - data.train: train.npz
    - data.train: sklearn:digits
    - data.validation: other.csv
    - data.test: other.csv
    - data.validation_fraction: 0.2
    - data.test_fraction: 0
    - data.split_seed: 1
    - data.format: csv
    - data.format: jsonl
    - data.label: kind
    - data.label: [b, a]
    - data.columns: [b, a]
    - data.drop_columns: [b, a]
    - data.categorical: [b, a]
    - data.missing: drop
    - data.missing: mean
    - data.missing: zero
    - data.decimal: comma
    - data.decimal: point
    - data.standardize: true
    - data.standardize_labels: true
    - data.tokenizer: someone/tokenizer

url:
  like: factory
  config:
    data: {train: "https://example.invalid/train.csv", sha256: *checksum}
  changes:
    - data.sha256: cdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd

arrays:
  like: factory
  config:
    data: {train: a.npy, train_labels: b.npy, validation: c.npy, validation_labels: d.npy, test: e.npy, test_labels: f.npy}
  changes:
    - data.train_labels: g.npy
    - data.validation_labels: g.npy
    - data.test_labels: g.npy
    - data.validation_sha256: *checksum
    - data.test_sha256: *checksum
    - data.train_labels_sha256: *checksum
    - data.validation_labels_sha256: *checksum
    - data.test_labels_sha256: *checksum
    - data.format: idx

images:
  like: factory
  config: {data: {train: images}}
  changes:
    - data.image_size: 8
    - data.image_size: [8, 4]
    - data.image_channels: 3

characters:
  like: factory
  config: {data: {train: train.txt}}
  changes:
    - data.context: 16
    - data.stride: 16
    - data.stride: 64
    - data.tokenizer: someone/tokenizer

texts:
  like: factory
  config: {data: {train: train.csv, tokenizer: someone/tokenizer}}
  changes:
    - data.text: [question, answer]
    - data.pack: true
    - data.pack: false

huggingface:
  like: factory
  config:
    model: {huggingface: someone/model, task: sequence_classification}
    # The release's defaults, which the upgrade step spells out.
    data: {train: train.csv, context: 64}
    training_optimizer_name: SGD
    lr_params: {initial_lr: 0.01}
  changes:
    - model.huggingface: someone/model@v2
    - model.task: causal_lm
    - model.task: text-classification
    - model.args: {dropout: 0}
    - data.tokenizer: someone/tokenizer
    - seed: 3

shards:
  config: {model: {factory: "ortsweep.models.mlp:mlp"}, train_data_dir: shards, batch_size: 8, num_updates: 12}
  changes: &of_shards
    - train_data_dir: other_shards
    - test_data_dir: other_shards
    - validation_data_dir: other_shards

onnx on shards:
  config: {model_path: model.onnx, train_data_dir: shards, batch_size: 8, num_updates: 12}
  changes: *of_shards

steps:
  like: factory
  config: {num_updates: null, num_train_steps: 12}
  changes:
    - num_train_steps: 24
    - gradient_accumulation_steps: 2

epochs:
  like: factory
  config: {num_updates: null, num_epochs: 2}
  changes:
    - num_epochs: 2.5

adam:
  like: factory
  config: {training_optimizer_name: Adam}
  changes:
    - optimizer.alpha: 0.8
    - optimizer.alpha: 0.9
    - optimizer.beta: 0.99
    - optimizer.lambda: 0.01
    - optimizer.epsilon: 1e-6
    - optimizer.max_norm: 2
    - optimizer.max_norm: null
    - optimizer.do_bias_correction: false
    - optimizer.weight_decay_mode: 1
    - optimizer.no_decay: ["b*", "a*"]
    - optimizer.no_decay: []

lamb:
  like: factory
  config: {training_optimizer_name: Lamb}
  changes:
    - optimizer.ratio_min: 0.1
    - optimizer.ratio_max: 5
    - optimizer.epsilon: 1e-8

continued:
  like: factory
  config: {checkpoint_to_load_path: checkpoint_4, lr_params: {warmup_mode: Cosine}}
  changes:
    - lr_params.warmup_ratio: 0.25
    - lr_params.min_lr: 0.001
    - lr_params.start_update: 4

mixed precision:
  like: factory
  config: {use_mixed_precision: true}
  changes:
    - use_bfloat16: true
    - loss_scale: 0

replicas:
  like: factory
  config: {data_parallel_size: 2}
  changes:
    - use_nccl: true
    - sharding.communication_backend: gloo
    - sharding.communication_backend: nccl
    - sharding.communication_backend: mpi
    - sharding.communication_backend: in_memory
    - sharding.auto_sync_gradients: false
    - sharding.enable_gradient_compression: true
    - sharding.overlap: true
    - sharding.overlap: false
    - sharding.timeout: 60
    - sharding.minimum_parameter_group_size: 64

gloo:
  like: replicas
  config: {sharding: {communication_backend: gloo}}
  changes:
    - deepspeed_zero.stage: 1
    - deepspeed_zero.stage: 2

local updates:
  like: replicas
  config: {sharding: {auto_sync_gradients: false}}
  changes:
    - sharding.sync_period: 4

compressed:
  like: replicas
  config: {sharding: {enable_gradient_compression: true}}
  changes:
    - sharding.compression_method: powersgd

pipeline:
  like: factory
  config: {pipeline_parallel_size: 2}
  changes:
    - pipeline_partition_cut_list: [[b, a]]

logged:
  like: factory
  config:
    checkpoints_dir: saved
    checkpoint_period: 4
    retention: {keep_last: 1}
    log_dir: board
    histogram_names: [weights]
  changes:
    - checkpoints_dir: other
    - checkpoint_period: 2
    - max_num_checkpoints: 3
    - retention.dry_run: true
    - scalar_names: [grad_norm]
    - histogram_names: [gradients]
    - histogram_period: 5

speed test:
  like: factory
  config: {is_perf_test: true, batch_size: null, global_batch_size: 16}
  changes:
    - perf_test_updates: 8
    - sweep.layouts: [1, 2, 4]

validated:
  like: factory
  config: {data: {train: train.csv, validation_fraction: 0.2}, evaluation_period: 4}
  changes: &of_evaluation
    - early_stopping.patience: 3
    - early_stopping.min_delta: 0.01
    - export_best_weights: true
    - evaluation_period: 2
    - sweep.metric: accuracy
    - sweep.metric: validation_accuracy
    - sweep.metric: train_loss
    - sweep.direction: max

# Here the evaluations decide the weights, so their settings count.
early stopping:
  like: validated
  config: {early_stopping: {patience: 2}}
  changes: *of_evaluation

best weights:
  like: validated
  config: {export_best_weights: true}
  changes: *of_evaluation

early stopping on shards:
  like: onnx on shards
  config: {validation_data_dir: shards, evaluation_period: 4, early_stopping: {patience: 2}}
  changes: *of_shards

sampled:
  like: factory
  config:
    sweep:
      sample:
        count: 3
        space:
          lr_params.initial_lr: {log_uniform: [1e-4, 1e-2]}
          model.args.dropout: {uniform: [0, 0.5]}
          num_updates: {integer: [10, 20]}
          batch_size: {choice: [4, 8, 16]}
  changes:
    - sweep.sample.space: {lr_params.initial_lr: {uniform: [0.1, 0.2]}}
    - sweep.sample.count: 5
    - sweep.sample.method: random
    - sweep.sample.seed: 1

halving:
  like: factory
  config:
    sweep: {grid: {lr_params.initial_lr: [0.01, 0.1]}, halving: {stops: [0.5]}}
  changes:
    - sweep.halving.stops: [0.25, 0.5]
    - sweep.halving.keep: 0.5
    - sweep.skip: [sgd-lr0.1-b8-374fd173fa]
