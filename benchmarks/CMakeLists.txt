# Built by `make bench` alone.
add_custom_target(tessera_benchmarks DEPENDS tessera_cli)
foreach(name bench_infer bench_memory bench_micro bench_peak bench_scaling)
  tessera_program(${name} SOURCES ${name}.cpp)
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  add_dependencies(tessera_benchmarks ${name})
endforeach()

# environment.yml has Open MPI. Without it, its column of the table stays empty.
find_path(OPEN_MPI_HEADERS mpi-ext.h)
find_library(OPEN_MPI_LIBRARY mpi)
if(OPEN_MPI_HEADERS AND OPEN_MPI_LIBRARY)
  add_executable(peer_mpi EXCLUDE_FROM_ALL peer_mpi.cpp)
  tessera_set_options(peer_mpi)
  target_include_directories(peer_mpi SYSTEM PRIVATE ${OPEN_MPI_HEADERS})
  target_link_libraries(peer_mpi PRIVATE ${OPEN_MPI_LIBRARY})
  add_dependencies(tessera_benchmarks peer_mpi)
endif()
