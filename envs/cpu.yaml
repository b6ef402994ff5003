# For `snakemake --sdm conda`. The versions are those of constraints.txt.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - altair==6.4.0
      - filelock==4.7.0
      - Jinja2==3.1.6
      - ninja==1.13.2
      - numpy==2.4.6
      - onnx==1.24.0
      - onnxruntime-training-cpu==1.19.2
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - scikit-learn==1.9.1
      - setuptools==84.2.1
      - tensorboard==2.22.0
      - torch==2.13.0
      - vl-convert-python==1.9.0.post1
