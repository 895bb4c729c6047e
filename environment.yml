# From the repository root: conda env create -f environment.yml
# The dependencies come from pyproject.toml, at the versions in constraints.txt.
name: sercore
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[test]
