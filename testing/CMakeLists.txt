file(GLOB sources CONFIGURE_DEPENDS *.cpp)
tessera_library(testing SOURCES ${sources} USES tessera_plans doctest::doctest)
