cmake_minimum_required(VERSION 3.25)
project(tessera VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

include(TesseraDependencies)
include(TesseraTargets)

# From the bottom up: a folder uses only those before it.
add_subdirectory(runtime)
add_subdirectory(dtensor)
add_subdirectory(plans)
add_subdirectory(fsdp)
add_subdirectory(pipeline)
add_subdirectory(models)
add_subdirectory(training)
add_subdirectory(testing)

add_library(tessera INTERFACE)
add_library(tessera::tessera ALIAS tessera)
target_link_libraries(tessera INTERFACE tessera_training)
tessera_expose(tessera.h)

add_subdirectory(cli)

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
  enable_testing()
  add_subdirectory(tests)
  include(TesseraInstall)
endif()
