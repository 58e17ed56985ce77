# Built by `make bench` alone.
add_custom_target(tessera_benchmarks DEPENDS tessera_cli)
foreach(name bench_infer bench_micro bench_peak bench_scaling)
  tessera_program(${name} SOURCES ${name}.cpp)
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(tessera_benchmarks ${name})
endforeach()
