# Programs that the tests start as ranks.
tessera_program(faulty_rank SOURCES programs/faulty_rank.cpp)
tessera_leave_unoptimised(faulty_rank)
tessera_program(soak SOURCES programs/soak.cpp programs/mixed_collectives.cpp)
add_dependencies(comm_tests faulty_rank soak tessera_cli)

# The shared-memory protocol alone, so that ThreadSanitizer's build of it is small.
set(protocol activity backend diagnosis message_cursor recorder reduce_kernel shm_backend
  shm_channel streaming call ../support/collective ../support/error)
list(TRANSFORM protocol REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/dtensor/comm/\\1.cpp")
add_executable(shm_threads EXCLUDE_FROM_ALL
  programs/shm_threads.cpp programs/mixed_collectives.cpp ${protocol})
tessera_set_options(shm_threads)
set_target_properties(shm_threads PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
