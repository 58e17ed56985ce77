file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tessera_library(plans SOURCES ${sources} USES tessera_dtensor)
