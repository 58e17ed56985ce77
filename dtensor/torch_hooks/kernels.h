#pragma once

// The kernels that `install` puts in place of LibTorch's own.
namespace tessera::detail {

void install_interceptors();
void install_memory_readers();
void install_parameter_data();

}  // namespace tessera::detail
