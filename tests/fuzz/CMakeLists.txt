# libFuzzer programs, which `make fuzz` builds and runs. They need Clang.

# The readers are compiled again, since the library's own objects are not instrumented.
function(tessera_fuzzer name)
  list(TRANSFORM ARGN PREPEND "${PROJECT_SOURCE_DIR}/runtime/" OUTPUT_VARIABLE readers)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}_fuzzer.cpp ${readers})
  tessera_set_options(${name}_fuzzer)
  set_target_properties(${name}_fuzzer PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(${name}_fuzzer PRIVATE -O1 -gline-tables-only ${sanitizers})
  target_link_options(${name}_fuzzer PRIVATE ${sanitizers})
  target_link_libraries(${name}_fuzzer PRIVATE nlohmann_json::nlohmann_json)
  target_include_directories(${name}_fuzzer SYSTEM PRIVATE "${UTFCPP_INCLUDE_DIR}")
endfunction()

tessera_fuzzer(npy io/npy.cpp support/error.cpp)
tessera_fuzzer(safetensors
  io/safetensors.cpp io/file.cpp io/json.cpp support/error.cpp support/pieces.cpp support/region.cpp)
set(exported archive evaluation formula graph operators program schema)
list(TRANSFORM exported REPLACE ".+" "../models/exported/\\0.cpp")
tessera_fuzzer(pt2
  ${exported} io/file.cpp io/json.cpp support/error.cpp support/pieces.cpp support/region.cpp)
