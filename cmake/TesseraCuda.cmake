# nvcc is called directly. CMake's CUDA language would have to be enabled by any project that
# fetches ours, and older versions of CMake do not know its C++20.

set(TESSERA_CUDA_ARCHITECTURES "80;90" CACHE STRING
  "GPUs that get machine code. The driver compiles the kernels for any other from 7.5 on.")
option(TESSERA_REFUSE_SPILLS "Fail if a CUDA kernel spills registers or uses local memory" OFF)

# tessera_add_cuda_source(<target> <file.cu>)
function(tessera_add_cuda_source target source)
  cmake_path(GET source STEM name)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu.o")
  set(flags -std=c++20 -O3 -DNDEBUG --expt-relaxed-constexpr -Xcompiler=-fPIC
    -gencode=arch=compute_75,code=compute_75)
  foreach(architecture IN LISTS TESSERA_CUDA_ARCHITECTURES)
    list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  if(TESSERA_REFUSE_SPILLS)
    list(APPEND flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags -ccbin "${CMAKE_CXX_COMPILER}")
  endif()
  add_custom_command(OUTPUT "${object}"
    COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" ${flags} -I "${TESSERA_INCLUDE_DIR}"
      -isystem "${LibTorch_INCLUDE_DIR}" -MD -MF "${object}.d"
      -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
    DEPENDS "${source}" DEPFILE "${object}.d" COMMENT "Building CUDA object ${source}" VERBATIM)
  target_sources(${target} PRIVATE "${object}")
endfunction()
