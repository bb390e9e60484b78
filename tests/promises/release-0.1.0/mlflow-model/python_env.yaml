build_dependencies:
- pip
dependencies:
- -r requirements.txt
python: 3.11.7
