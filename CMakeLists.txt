cmake_minimum_required(VERSION 3.24)
project(stepwatch LANGUAGES C CXX)

option(STEPWATCH_TESTS "Build the C++ tests and benchmarks" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(cmake/dependencies.cmake)

# GCC 12 warns wrongly: of overlap in std::string concatenation, and of moves out of a std::variant.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers 
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-maybe-uninitialized>")

# Parsing the libraries' headers is most of the time, so each folder is one translation unit.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS
  csrc/record/*.cc csrc/analysis/*.cc csrc/telemetry/*.cc csrc/watch/*.cc csrc/checkpoint/*.cc)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(csrc/checkpoint/checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
add_library(stepwatch_engine STATIC ${engine_sources})
compile_by_folder(stepwatch_engine)
target_include_directories(stepwatch_engine PUBLIC csrc)
target_include_directories(stepwatch_engine SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(stepwatch_engine PUBLIC
  absl::flat_hash_map absl::flat_hash_set absl::inlined_vector absl::str_format absl::strings
  Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB module_sources CONFIGURE_DEPENDS csrc/recorder/*.c csrc/recorder/*.cc csrc/bindings/*.cc)
pybind11_add_module(_core NO_EXTRAS ${module_sources})
compile_by_folder(_core)
target_link_libraries(_core PRIVATE stepwatch_engine)
# Some builds of torch bring an Abseil of their own.
target_link_options(_core PRIVATE -Wl,--exclude-libs,ALL)

install(TARGETS _core DESTINATION stepwatch)
# The adapter ships as source, to be compiled against whichever torch is installed.
install(DIRECTORY csrc/torch DESTINATION stepwatch/adapter_source)
install(FILES csrc/record/event.h DESTINATION stepwatch/adapter_source/record)
install(FILES csrc/recorder/adapter_api.h DESTINATION stepwatch/adapter_source/recorder)
install(FILES python/_stepwatch_autoload.py DESTINATION .)

if(STEPWATCH_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cc)
  add_executable(stepwatch_tests ${test_sources})
  compile_by_folder(stepwatch_tests)
  # The code under test is in the engine, which stays optimised.
  target_compile_options(stepwatch_tests PRIVATE -O1)
  target_include_directories(stepwatch_tests PRIVATE tests/cpp)
  target_link_libraries(stepwatch_tests PRIVATE stepwatch_engine GTest::gmock GTest::gtest_main)

  find_package(benchmark REQUIRED)
  add_executable(stepwatch_benchmarks EXCLUDE_FROM_ALL benchmarks/engine.cc)
  target_include_directories(stepwatch_benchmarks PRIVATE tests/cpp)
  target_link_libraries(stepwatch_benchmarks PRIVATE stepwatch_engine benchmark::benchmark_main)
  add_library(stepwatch_simulated_nodes MODULE EXCLUDE_FROM_ALL benchmarks/simulated_nodes.cc)
  target_include_directories(stepwatch_simulated_nodes PRIVATE tests/cpp)
  target_link_libraries(stepwatch_simulated_nodes PRIVATE stepwatch_engine)
endif()
