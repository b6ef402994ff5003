# For `snakemake --sdm conda`: the `artifacts` rule, the only one that needs onnxruntime-training.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - filelock==4.7.0
      - flatbuffers==26.12.11
      - ml_dtypes==0.6.0
      - ninja==1.13.2
      - numpy==2.4.6
      - onnx==1.24.0
      - onnxruntime-training-cpu==1.19.2
      - pillow==13.0.0
      - protobuf==7.37.1
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - setuptools==84.2.1
      - torch==2.13.0
