tessera_program(tessera_cli SOURCES main.cpp train_flags.cpp USES CLI11::CLI11)
set_target_properties(tessera_cli PROPERTIES OUTPUT_NAME tessera)
target_compile_definitions(tessera_cli PRIVATE TESSERA_VERSION="${PROJECT_VERSION}")
