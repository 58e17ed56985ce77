file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tessera_library(runtime SOURCES ${sources} USES $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(tessera_runtime SYSTEM PRIVATE "${UTFCPP_INCLUDE_DIR}")
if(LibTorch_CUDA_LIBRARY AND CUDAToolkit_FOUND)
  include(TesseraCuda)
  tessera_add_cuda_source(tessera_runtime kernels/cuda/launch.cu)
endif()

file(CONFIGURE OUTPUT "${TESSERA_INCLUDE_DIR}/tessera/version.h" CONTENT [[
#pragma once
namespace tessera {
inline constexpr const char* kVersion = "@PROJECT_VERSION@";
}
]])

# Stand-ins for Gloo's headers, searched last so that real ones win.
set(gloo_dir "${CMAKE_CURRENT_BINARY_DIR}/gloo_headers")
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "${gloo_dir}/gloo/${header}.h"
    CONTENT "#include <tessera/runtime/comm/gloo/gloo_declarations.h>\n")
endforeach()
set_source_files_properties(comm/gloo/gloo_connection.cpp PROPERTIES
  COMPILE_OPTIONS "-idirafter;${gloo_dir}" SKIP_UNITY_BUILD_INCLUSION ON)
