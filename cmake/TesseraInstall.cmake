# `cmake --install` and CPack: the libraries, the program, and the headers that users can reach.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A header is public if tessera.h or the test harness includes it.
set(pending tessera.h testing/check_rule.h testing/ranks.h)
set(headers)
while(pending)
  list(POP_FRONT pending header)
  if(NOT header IN_LIST headers)
    list(APPEND headers ${header})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/tessera/${folder}")
    file(STRINGS ${header} included REGEX "^#include <tessera/")
    list(TRANSFORM included REPLACE "^#include <tessera/(.*)>.*" "\\1")
    list(APPEND pending ${included})
  endif()
endwhile()

get_property(libraries GLOBAL PROPERTY TESSERA_LIBRARIES)
set_target_properties(tessera_cli PROPERTIES
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" INSTALL_RPATH_USE_LINK_PATH ON EXPORT_NAME cli)
install(TARGETS tessera tessera_cli ${libraries} EXPORT tessera
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tessera")
install(EXPORT tessera NAMESPACE tessera:: FILE tessera-targets.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(tessera-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tessera-config.cmake cmake/FindLibTorch.cmake
  "${PROJECT_BINARY_DIR}/tessera-config-version.cmake" DESTINATION "${package_dir}")

set(CPACK_GENERATOR TGZ)
include(CPack)
