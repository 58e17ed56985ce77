# Each folder of the library has one here, which becomes the program <folder>_tests.

file(GLOB support CONFIGURE_DEPENDS main.cpp support/*.cpp)
add_library(test_support STATIC ${support})
tessera_configure(test_support)
tessera_leave_unoptimised(test_support)
target_link_libraries(test_support PUBLIC
  tessera::tessera tessera_testing nlohmann_json::nlohmann_json)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PUBLIC
  TESSERA_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" TESSERA_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Under Clang 22 doctest names cases by line, and such names collide in a unity build.
target_compile_definitions(test_support PUBLIC DOCTEST_COUNTER=__COUNTER__)
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(fuzz)
add_subdirectory(parity)

option(TESSERA_ONLY_DEVICE_TESTS "Build only the test files with a suite for any device" OFF)

include("${doctest_DIR}/doctest.cmake")
foreach(folder runtime dtensor plans testing fsdp pipeline models training cli project)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/tests/runtime/programs/")
  if(TESSERA_ONLY_DEVICE_TESTS AND NOT folder MATCHES "testing|cli|project")
    foreach(source IN LISTS sources)
      file(STRINGS "${source}" suites REGEX "any device")
      if(source MATCHES "_test.cpp$" AND NOT suites)
        list(REMOVE_ITEM sources "${source}")
      endif()
    endforeach()
  endif()
  tessera_program(${folder}_tests SOURCES ${sources} USES test_support)
  tessera_leave_unoptimised(${folder}_tests)
  # The programs that the cli tests start would take a GPU, and the tests expect a CPU's results.
  set(properties)
  if(folder STREQUAL "cli")
    set(properties PROPERTIES ENVIRONMENT "CUDA_VISIBLE_DEVICES=")
  endif()
  doctest_discover_tests(${folder}_tests TEST_PREFIX "${folder}: " ${properties})
endforeach()

add_subdirectory(runtime)
add_subdirectory(hosts)
add_subdirectory(simulated_gpu)

# tessera_test_over_gloo(<folder> [<doctest filter>...]) runs those tests again, over Gloo.
function(tessera_test_over_gloo folder)
  if(TARGET ${folder}_tests)
    add_test(NAME "${folder}: over Gloo" COMMAND ${folder}_tests ${ARGN})
    set_tests_properties("${folder}: over Gloo" PROPERTIES ENVIRONMENT TESSERA_TEST_BACKEND=gloo)
  endif()
endfunction()
foreach(folder runtime fsdp pipeline training)
  tessera_test_over_gloo(${folder} --test-suite=*gloo*)
endforeach()
