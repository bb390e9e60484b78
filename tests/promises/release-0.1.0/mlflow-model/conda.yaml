channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - mlflow==3.18.2
  - numpy==2.4.6
  - pandas==3.1.2
  - platformdirs==4.16.0
  - pyarrow==26.0.1
  - safetensors==0.8.0
  - torch==2.13.0
name: derand
