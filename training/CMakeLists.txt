file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tessera_library(training SOURCES ${sources} USES tessera_models)

target_include_directories(tessera_training SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
