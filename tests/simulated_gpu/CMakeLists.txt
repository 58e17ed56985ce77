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

foreach(folder comm dtensor plans fsdp pipeline models training)
  target_link_libraries(${folder}_tests PRIVATE simulated_gpu)
  add_test(NAME "${folder}: on simulated GPUs" COMMAND ${folder}_tests "--test-suite=*any device*")
  set_tests_properties("${folder}: on simulated GPUs" PROPERTIES ENVIRONMENT
    "TESSERA_TEST_SIMULATES_GPUS=1;TESSERA_TEST_DEVICE=cuda;TESSERA_PROPERTY_CASES=150")
endforeach()
