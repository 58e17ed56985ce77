# Programs that the tests start as ranks.
tessera_program(faulty_rank SOURCES programs/faulty_rank.cpp)
tessera_leave_unoptimised(faulty_rank)
tessera_program(soak SOURCES programs/soak.cpp programs/mixed_collectives.cpp)
add_dependencies(runtime_tests faulty_rank soak tessera_cli)

# The shared-memory protocol alone, so that ThreadSanitizer's build of it is small.
set(protocol comm/backend comm/message_cursor comm/recorder comm/reduce_kernel comm/shm/shm_backend
  comm/shm/shm_channel comm/streaming job/activity job/call job/diagnosis support/collective
  support/error)
list(TRANSFORM protocol REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/runtime/\\1.cpp")
add_executable(shm_threads EXCLUDE_FROM_ALL
  programs/shm_threads.cpp programs/mixed_collectives.cpp ${protocol})
tessera_set_options(shm_threads)
set_target_properties(shm_threads PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
