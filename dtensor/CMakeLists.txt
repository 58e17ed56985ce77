file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tessera_library(dtensor SOURCES ${sources} USES tessera_runtime)
target_include_directories(tessera_dtensor SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
