# Finds all that the build needs, and names whatever is missing in one message.

find_package(LibTorch REQUIRED)
if(TESSERA_REQUIRE_CUDA AND NOT LibTorch_NCCL_INCLUDE_DIR)
  message(FATAL_ERROR "This build needs a LibTorch with CUDA, and the CUDA Toolkit.")
endif()

find_package(nlohmann_json 3.11 QUIET)
find_package(CLI11 2.1 QUIET)
find_package(doctest 2.4 QUIET)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
# Their CMake packages differ by distribution, and Debian's toml++ would link a shared library.
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h)
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp)

set(found nlohmann_json_FOUND CLI11_FOUND doctest_FOUND XXHASH_INCLUDE_DIR
  TOMLPLUSPLUS_INCLUDE_DIR UTFCPP_INCLUDE_DIR)
set(packages nlohmann-json3-dev libcli11-dev doctest-dev libxxhash-dev
  libtomlplusplus-dev libutfcpp-dev)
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
