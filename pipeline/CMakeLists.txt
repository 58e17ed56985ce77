file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tessera_library(pipeline SOURCES ${sources} USES tessera_plans)
