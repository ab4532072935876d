cmake_minimum_required(VERSION 3.19)
project(embed LANGUAGES C)

set(MODEL "" CACHE FILEPATH "all-MiniLM-L6-v2 as an ONNX file")
find_program(STREAMPACK streampack REQUIRED)
find_path(ORT_INCLUDE onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

# The list of shards depends on the model, so the conversion is part of configuring.
# Every build configures again if the model has changed.
set(generated "${CMAKE_CURRENT_BINARY_DIR}/minilm")
execute_process(
  COMMAND "${STREAMPACK}" build "${MODEL}" -o "${generated}" --tag minilm --dtype f16 --embed incbin --incremental
  COMMAND_ERROR_IS_FATAL ANY
)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${MODEL}")
add_subdirectory("${generated}" minilm-objects)

add_executable(embed embed.c)
target_include_directories(embed PRIVATE "${ORT_INCLUDE}")
target_link_libraries(embed PRIVATE minilm "${ORT_LIBRARY}")
