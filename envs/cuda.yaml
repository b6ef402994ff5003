# For `snakemake --sdm conda`: the guard, training and evaluation with `device: cuda`. The machine provides the driver and nvcc.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - filelock==4.7.0
      - flatbuffers==26.12.11
      - ml_dtypes==0.6.0
      - mpi4py==4.1.2
      - ninja==1.13.2
      - numpy==2.4.6
      - onnx==1.24.0
      - onnxruntime-gpu[cuda,cudnn]==1.32.0
      - pillow==13.0.0
      - protobuf==7.37.1
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - scikit-learn==1.9.1
      - scipy==1.17.1
      - sentencepiece==0.2.3
      - setuptools==84.2.1
      - tensorboard==2.22.0
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
