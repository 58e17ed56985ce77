tessera_program(tessera_cli SOURCES main.cpp train_flags.cpp USES CLI11::CLI11)
add_executable(tessera::cli ALIAS tessera_cli)
set_target_properties(tessera_cli PROPERTIES OUTPUT_NAME tessera)
target_compile_definitions(tessera_cli PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
