# Finds all that the build needs, and names whatever is missing in one message.

find_package(LibTorch REQUIRED)
if(TESSERA_REQUIRE_CUDA AND NOT LibTorch_NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "This build needs a LibTorch with CUDA, and the CUDA Toolkit.")
endif()

find_package(nlohmann_json 3.11 QUIET)
find_package(CLI11 2.1 QUIET)
find_package(doctest 2.4 QUIET)
find_path(XXHASH_INCLUDE_DIR xxhash.h)

set(found nlohmann_json_FOUND CLI11_FOUND doctest_FOUND XXHASH_INCLUDE_DIR)
set(packages nlohmann-json3-dev libcli11-dev doctest-dev libxxhash-dev)
set(missing)
foreach(variable package IN ZIP_LISTS found packages)
  if(NOT ${variable})
    string(APPEND missing " ${package}")
  endif()
endforeach()
if(missing)
  message(FATAL_ERROR "Tessera needs header-only libraries that are not installed. On Debian or "
    "Ubuntu: apt install${missing}. Elsewhere, add their prefix to CMAKE_PREFIX_PATH.")
endif()
