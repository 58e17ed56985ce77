# The peer for generation. Only `make bench` installs it, into build/peers/.
name: tessera-llama-cpp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=9222=cpu_mkl*
