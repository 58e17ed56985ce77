# A LibTorch with CUDA has its own GPU support, which cannot be replaced.
if(LibTorch_CUDA_LIBRARY)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(simulated_gpu OBJECT ${sources})
tessera_configure(simulated_gpu)
tessera_leave_unoptimised(simulated_gpu)
target_link_libraries(simulated_gpu PRIVATE tessera::tessera)
target_include_directories(simulated_gpu PRIVATE ..)
target_compile_definitions(simulated_gpu INTERFACE TESSERA_CAN_SIMULATE_GPUS)

foreach(folder runtime dtensor plans fsdp pipeline models training)
  target_link_libraries(${folder}_tests PRIVATE simulated_gpu)
endforeach()

# The rest of the suites take minutes more, and are left to `make test-simulated-gpus`.
add_test(NAME "runtime: on simulated GPUs" COMMAND runtime_tests "--test-suite=*any device*")
add_test(NAME "pipeline: on simulated GPUs" COMMAND pipeline_tests "--test-suite=segments of*")
add_test(NAME "training: on simulated GPUs" COMMAND training_tests "--test-suite=what differs*")
set_tests_properties(
  "runtime: on simulated GPUs" "pipeline: on simulated GPUs" "training: on simulated GPUs"
  PROPERTIES ENVIRONMENT "TESSERA_TEST_SIMULATES_GPUS=1;TESSERA_TEST_DEVICE=cuda")

add_test(NAME "fsdp: on simulated GPUs" COMMAND fsdp_tests "--test-suite=the work of a GPU*")
set_tests_properties("fsdp: on simulated GPUs"
  PROPERTIES ENVIRONMENT "TESSERA_TEST_SIMULATES_GPUS=1;TESSERA_TEST_DEVICE=cuda")
add_test(NAME "training: on one simulated GPU"
  COMMAND training_tests "--test-case=the trainer evaluates*")
set_tests_properties("training: on one simulated GPU" PROPERTIES
  ENVIRONMENT "TESSERA_TEST_SIMULATES_GPUS=1;TESSERA_TEST_DEVICE=cuda;CUDA_VISIBLE_DEVICES=0")
add_test(NAME "models: on simulated GPUs" COMMAND models_tests
  "--test-case=a mixture takes*,experts and their*,a program's own attention*,a model on a sharded*")
set_tests_properties("models: on simulated GPUs"
  PROPERTIES ENVIRONMENT "TESSERA_TEST_SIMULATES_GPUS=1;TESSERA_TEST_DEVICE=cuda")
