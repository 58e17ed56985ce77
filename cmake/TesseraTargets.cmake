# How every target of the project is made.

# Headers sit beside their sources but are included as <tessera/...>, so links stand in for them.
set(TESSERA_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${TESSERA_INCLUDE_DIR}/tessera")
function(tessera_expose name)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${name}" "${TESSERA_INCLUDE_DIR}/tessera/${name}" SYMBOLIC)
endfunction()

function(tessera_set_options target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${TESSERA_INCLUDE_DIR}>")
  target_link_libraries(${target} PUBLIC LibTorch::LibTorch)
endfunction()

# LibTorch's headers are compiled once, which saves most of each source file's time.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/pch.cpp" CONTENT "")
function(tessera_precompiled_header target)
  add_library(${target} OBJECT "${PROJECT_BINARY_DIR}/pch.cpp")
  tessera_set_options(${target})
  target_precompile_headers(${target} PRIVATE
    ${ARGN} <fmt/format.h> <fmt/ranges.h> <filesystem> <ranges> <span>)
endfunction()
# Not all of <torch/torch.h>: each unit would instantiate its modules' virtual functions again.
tessera_precompiled_header(tessera_pch
  <ATen/ATen.h> <torch/autograd.h> <torch/library.h> <torch/nn/module.h>)

function(tessera_configure target)
  tessera_set_options(${target})
  target_precompile_headers(${target} REUSE_FROM tessera_pch)
  # Each unit costs seconds whatever it holds. Larger ones would make a recompilation slow.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
endfunction()

# tessera_library(<folder> SOURCES ... USES ...) makes the target tessera_<folder>.
function(tessera_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  tessera_expose(${folder})
  add_library(tessera_${folder} STATIC ${arg_SOURCES})
  add_library(tessera::${folder} ALIAS tessera_${folder})
  set_target_properties(tessera_${folder} PROPERTIES EXPORT_NAME ${folder})
  set_property(GLOBAL APPEND PROPERTY TESSERA_LIBRARIES tessera_${folder})
  tessera_configure(tessera_${folder})
  # Each room is one unit, so that a new file does not shift the others into other units.
  set_target_properties(tessera_${folder} PROPERTIES UNITY_BUILD_MODE GROUP OPTIMIZE_DEPENDENCIES ON)
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(GET source PARENT_PATH room)
    cmake_path(GET room FILENAME room)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${room})
  endforeach()
  target_link_libraries(tessera_${folder} PUBLIC ${arg_USES})
endfunction()

# tessera_program(<target> SOURCES ... USES ...) makes a program in bin/.
function(tessera_program target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_executable(${target} ${arg_SOURCES})
  tessera_configure(${target})
  target_link_libraries(${target} PRIVATE tessera::tessera ${arg_USES})
endfunction()

# Optimising tests and examples would cost more time than it saves.
tessera_precompiled_header(tessera_unoptimised_pch <torch/torch.h>)
target_compile_options(tessera_unoptimised_pch PRIVATE -O0)
function(tessera_leave_unoptimised target)
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES PRECOMPILE_HEADERS_REUSE_FROM tessera_unoptimised_pch)
endfunction()
