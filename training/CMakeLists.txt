file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
tessera_library(training SOURCES ${sources} USES tessera_models)

target_include_directories(tessera_training SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")

# The Python that tokenizes is compiled in as text, so that a program needs no file beside it.
find_program(TESSERA_PYTHON python3)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS data/text_tool.py)
file(READ data/text_tool.py text_tool)
file(CONFIGURE OUTPUT "${TESSERA_INCLUDE_DIR}/tessera/text_tool.h" @ONLY CONTENT [[
#pragma once
namespace tessera::detail {
inline constexpr const char* kPythonOfBuild = R"path(@TESSERA_PYTHON@)path";
inline constexpr const char* kTextToolSource = R"python(@text_tool@)python";
}
]])
