file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tessera_library(models SOURCES ${sources} USES tessera_fsdp tessera_pipeline)
