# find_package(streampack) reads this file. docs/build-systems.md describes its two functions.

if(CMAKE_VERSION VERSION_LESS 3.20)
  set(streampack_FOUND FALSE)
  set(streampack_NOT_FOUND_MESSAGE "streampack needs CMake 3.20 or newer")
  return()
endif()

# The command of the Python environment that this file is in comes before any other.
find_program(STREAMPACK_EXECUTABLE streampack PATHS "${CMAKE_CURRENT_LIST_DIR}/../../../../../../../bin"
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
find_program(STREAMPACK_EXECUTABLE streampack NO_CMAKE_FIND_ROOT_PATH)
if(NOT STREAMPACK_EXECUTABLE)
  set(streampack_FOUND FALSE)
  set(streampack_NOT_FOUND_MESSAGE "the command streampack is not on the path; set STREAMPACK_EXECUTABLE")
  return()
endif()

cmake_policy(PUSH)
cmake_policy(VERSION 3.20)

function(streampack_add_model name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "SOURCE" "OPTIONS;DEPENDS")
  if(NOT DEFINED arg_SOURCE OR DEFINED arg_UNPARSED_ARGUMENTS OR NOT name MATCHES "^[A-Za-z][A-Za-z0-9_]*$")
    message(FATAL_ERROR "usage: streampack_add_model(NAME SOURCE path [OPTIONS ...] [DEPENDS ...]), "
      "where NAME is a C identifier")
  endif()
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  if(NOT "C" IN_LIST languages)
    message(FATAL_ERROR "streampack_add_model generates C; add C to the languages of your project()")
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/streampack/${name}")
  set(tensors)
  foreach(number RANGE 15)
    list(APPEND tensors "${folder}/${name}_tensors_${number}.c")
  endforeach()
  set(files .h _ort.h .c _index.c _names.c _wiring.c _ops.c)
  list(TRANSFORM files PREPEND "${folder}/${name}")

  # A file whose content stays keeps its time, so the depfile is what shows that the command has run.
  set(depfile "${folder}.d")
  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(
    OUTPUT "${depfile}"
    BYPRODUCTS ${files} ${tensors}
    COMMAND "${STREAMPACK_EXECUTABLE}" build ${arg_OPTIONS} --target c --tag ${name} --stable-names --incremental
      --output "${folder}" --depfile "${depfile}" -- "${arg_SOURCE}"
    DEPENDS "${STREAMPACK_EXECUTABLE}" ${arg_DEPENDS}
    DEPFILE "${depfile}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Converting the model ${name}"
    VERBATIM
  )
  # With a target of its own for the conversion, make only looks at the sources' times afterwards.
  add_custom_target(${name}_convert DEPENDS "${depfile}")
  add_library(${name} STATIC ${files} ${tensors})
  add_dependencies(${name} ${name}_convert)

  target_compile_features(${name} PRIVATE c_std_99)
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${folder}>")
  if(CMAKE_C_COMPILER_ID MATCHES "GNU|Clang")
    # With --embed incbin, link-time optimization would assemble these where the data file is not found.
    set_source_files_properties(${tensors} PROPERTIES COMPILE_OPTIONS -fno-lto)
  endif()
  if(NOT CMAKE_SYSTEM_NAME STREQUAL "Generic")
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  endif()
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF STREAMPACK_DATA_FILE "${folder}/${name}.data")
endfunction()

function(streampack_install_model name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_DATA" "EXPORT;DATA_DESTINATION" "")
  set(data_file "")
  if(TARGET "${name}")
    get_target_property(data_file ${name} STREAMPACK_DATA_FILE)
  endif()
  if(NOT data_file OR DEFINED arg_UNPARSED_ARGUMENTS OR DEFINED arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "usage: streampack_install_model(NAME [EXPORT set] [DATA_DESTINATION dir | NO_DATA]), "
      "where NAME is the target of a model")
  endif()
  include(GNUInstallDirs)
  get_filename_component(folder "${data_file}" DIRECTORY)

  set(export)
  if(DEFINED arg_EXPORT)
    set(export EXPORT "${arg_EXPORT}")
  endif()
  install(TARGETS ${name} ${export} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(FILES "${folder}/${name}.h" "${folder}/${name}_ort.h" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" OPTIONAL)
  if(arg_NO_DATA)
    return()
  endif()

  if(NOT DEFINED arg_DATA_DESTINATION)
    set(arg_DATA_DESTINATION "${CMAKE_INSTALL_DATADIR}/${name}")
  endif()
  # The data file's name is only known after the conversion. The manifest follows it, as in a build.
  install(DIRECTORY "${folder}/" DESTINATION "${arg_DATA_DESTINATION}"
    FILES_MATCHING PATTERN "${name}.*.data" PATTERN ".*" EXCLUDE)
  install(FILES "${folder}/${name}.manifest" DESTINATION "${arg_DATA_DESTINATION}")
  set_property(TARGET ${name} PROPERTY STREAMPACK_DATA_DESTINATION "${arg_DATA_DESTINATION}")
  set_property(TARGET ${name} APPEND PROPERTY EXPORT_PROPERTIES STREAMPACK_DATA_DESTINATION)
endfunction()

cmake_policy(POP)
