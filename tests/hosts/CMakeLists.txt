# These need root, so only `make test-hosts` builds and runs them.
tessera_program(hosts_tests SOURCES hosts_test.cpp ../comm/processes.cpp
  USES test_support nlohmann_json::nlohmann_json)
tessera_leave_unoptimised(hosts_tests)
set_target_properties(hosts_tests PROPERTIES EXCLUDE_FROM_ALL ON)
add_dependencies(hosts_tests faulty_rank tessera_cli)
