# Defines LibTorch::LibTorch, with the fmt that this LibTorch was built against.
# LibTorch's own config file is not used: it demands Protobuf, MKL and nvcc, which we do not call.

find_path(LibTorch_INCLUDE_DIR ATen/ATen.h)
find_library(LibTorch_CPU_LIBRARY torch_cpu)
find_library(LibTorch_C10_LIBRARY c10)
find_path(LibTorch_FMT_INCLUDE_DIR fmt/format.h)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY LibTorch_INCLUDE_DIR
                LibTorch_FMT_INCLUDE_DIR
  REASON_FAILURE_MESSAGE "Set LibTorch_ROOT to the folder that holds LibTorch's include/ and lib/.")
if(NOT LibTorch_FOUND OR TARGET LibTorch::LibTorch)
  return()
endif()

find_package(Threads REQUIRED)
add_library(LibTorch::LibTorch INTERFACE IMPORTED)
target_include_directories(LibTorch::LibTorch INTERFACE
  "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include"
  "${LibTorch_FMT_INCLUDE_DIR}")
target_compile_definitions(LibTorch::LibTorch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(LibTorch::LibTorch INTERFACE
  "${LibTorch_CPU_LIBRARY}" "${LibTorch_C10_LIBRARY}" Threads::Threads)

cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH library_dir)
find_library(LibTorch_FMT_LIBRARY fmt PATHS "${library_dir}" NO_DEFAULT_PATH)
if(LibTorch_FMT_LIBRARY)
  target_link_libraries(LibTorch::LibTorch INTERFACE "${LibTorch_FMT_LIBRARY}")
else()
  target_compile_definitions(LibTorch::LibTorch INTERFACE FMT_HEADER_ONLY)
endif()

find_library(LibTorch_CUDA_LIBRARY torch_cuda PATHS "${library_dir}" NO_DEFAULT_PATH)
if(LibTorch_CUDA_LIBRARY)
  find_package(CUDAToolkit QUIET)
endif()
if(LibTorch_CUDA_LIBRARY AND NOT CUDAToolkit_FOUND)
  message(STATUS "This LibTorch has CUDA, but there is no CUDA Toolkit: building for the CPU alone")
elseif(LibTorch_CUDA_LIBRARY)
  find_library(LibTorch_C10_CUDA_LIBRARY c10_cuda PATHS "${library_dir}" NO_DEFAULT_PATH REQUIRED)
  # NVIDIA's wheels lie beside PyTorch's. CMake would drop ".." without following a link to it.
  file(REAL_PATH "${library_dir}" real_library_dir)
  cmake_path(SET nvidia_dir NORMALIZE "${real_library_dir}/../../nvidia")
  find_path(LibTorch_NCCL_INCLUDE_DIR nccl.h REQUIRED
    HINTS "${nvidia_dir}/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
  target_include_directories(LibTorch::LibTorch INTERFACE "${LibTorch_NCCL_INCLUDE_DIR}")
  target_compile_definitions(LibTorch::LibTorch INTERFACE USE_C10D_NCCL)
  target_link_libraries(LibTorch::LibTorch INTERFACE
    "${LibTorch_CUDA_LIBRARY}" "${LibTorch_C10_CUDA_LIBRARY}" CUDA::cudart)
  # NVRTC opens this by name, and in a wheel only Python would have loaded it.
  file(GLOB builtins "${nvidia_dir}/*/lib/libnvrtc-builtins.so.*")
  if(builtins)
    target_link_libraries(LibTorch::LibTorch INTERFACE
      -Wl,--push-state,--no-as-needed ${builtins} -Wl,--pop-state)
  endif()
endif()
