# Defines tessera::tessera, the program tessera::cli, and the harness tessera::testing, whose users
# find and link doctest themselves.

include(CMakeFindDependencyMacro)
list(PREPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}")
find_dependency(LibTorch)
list(POP_FRONT CMAKE_MODULE_PATH)
include("${CMAKE_CURRENT_LIST_DIR}/tessera-targets.cmake")
