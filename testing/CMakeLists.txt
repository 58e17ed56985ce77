file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tessera_library(testing SOURCES ${sources} USES tessera_plans $<BUILD_INTERFACE:doctest::doctest>)
