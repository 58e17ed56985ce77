# Each NAME.cpp becomes the program bin/NAME.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  cmake_path(GET source STEM name)
  tessera_program(${name} SOURCES ${source})
  tessera_leave_unoptimised(${name})
endforeach()
