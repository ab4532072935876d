cmake_minimum_required(VERSION 3.20)
project(embed LANGUAGES C)

set(MODEL "" CACHE FILEPATH "all-MiniLM-L6-v2 as an ONNX file")
find_package(streampack REQUIRED)
find_path(ORT_INCLUDE onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

streampack_add_model(minilm SOURCE "${MODEL}" OPTIONS --dtype f16 --embed incbin)

add_executable(embed embed.c)
target_include_directories(embed PRIVATE "${ORT_INCLUDE}")
target_link_libraries(embed PRIVATE minilm "${ORT_LIBRARY}")
