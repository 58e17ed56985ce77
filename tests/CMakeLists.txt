file(GLOB_RECURSE sources CONFIGURE_DEPENDS main.cpp *_test.cpp *_samples.cpp support/*.cpp)
tessera_program(tessera_tests SOURCES ${sources} USES tessera_testing)
target_include_directories(tessera_tests PRIVATE .)
target_compile_definitions(tessera_tests PRIVATE
  TESSERA_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" TESSERA_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Optimising tests would cost more time than it saves.
tessera_precompiled_header(tessera_tests_pch)
target_compile_options(tessera_tests_pch PRIVATE -O0)
target_compile_options(tessera_tests PRIVATE -O0)
set_target_properties(tessera_tests PROPERTIES PRECOMPILE_HEADERS_REUSE_FROM tessera_tests_pch)

include("${doctest_DIR}/doctest.cmake")
doctest_discover_tests(tessera_tests)
add_test(NAME "the comm, fsdp and checkpoint suites pass over Gloo"
  COMMAND tessera_tests --test-suite=comm,fsdp,checkpoints)
set_tests_properties("the comm, fsdp and checkpoint suites pass over Gloo" PROPERTIES
  ENVIRONMENT TESSERA_TEST_BACKEND=gloo)
