# Everything that builds, tests and measures Tessera. `make` installs it into .deps/.
name: tessera
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - fmt=12.1.0 # as LibTorch pins it
  - cli11=2.7.2
  - doctest=2.5.2
  - nlohmann_json=3.12.0
  - tomlplusplus=3.3.0
  - utfcpp=4.09
  - xxhash=0.8.3
  - clangxx=22.1.0
  - lld=22.1.6
  - ccache=4.14
  - cmake=4.4.4
  - ninja=1.13.2
  # Linters
  - clang-tools=22.1.0
  - mypy=1.20.0
  - ruff=0.16.9
  # The oracle and the peer, on the same LibTorch build
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5.9.0
  - openmpi=5.0.11
