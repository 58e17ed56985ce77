# A user's project. With TESSERA_GIT it fetches Tessera, and otherwise finds an installed one.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(TESSERA_GIT)
  include(FetchContent)
  FetchContent_Declare(tessera GIT_REPOSITORY "${TESSERA_GIT}" GIT_TAG HEAD)
  FetchContent_MakeAvailable(tessera)
else()
  find_package(tessera REQUIRED)
endif()

add_executable(train_llama train_llama.cpp)
target_link_libraries(train_llama PRIVATE tessera::tessera)

add_executable(own_family own_family.cpp)
target_link_libraries(own_family PRIVATE tessera::tessera)

find_package(doctest REQUIRED)
add_executable(own_suite own_suite.cpp)
target_link_libraries(own_suite PRIVATE tessera::tessera tessera::testing doctest::doctest)

enable_testing()
add_test(NAME own_suite COMMAND own_suite)
add_test(NAME train_llama COMMAND tessera::cli run -n 4 $<TARGET_FILE:train_llama>
  "${PROJECT_SOURCE_DIR}/train_llama.cpp" tiny 3)
add_test(NAME own_family COMMAND tessera::cli run -n 2 $<TARGET_FILE:own_family>
  "${PROJECT_SOURCE_DIR}/train_llama.cpp")
