# These need root, so only `make test-hosts` builds and runs them.
tessera_program(hosts_tests SOURCES hosts_test.cpp USES test_support)
tessera_leave_unoptimised(hosts_tests)
set_target_properties(hosts_tests PROPERTIES EXCLUDE_FROM_ALL ON)
add_library(slow_shm MODULE EXCLUDE_FROM_ALL slow_shm.cpp)
target_link_libraries(slow_shm PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(hosts_tests PRIVATE TESSERA_SLOW_SHM="$<TARGET_FILE:slow_shm>")
add_dependencies(hosts_tests faulty_rank slow_shm tessera_cli)
