file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tessera_library(fsdp SOURCES ${sources} USES tessera_plans)
