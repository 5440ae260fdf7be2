# Builds `jseq_core`, the CPU kernel, which knows no framework, and `libjseq.so`, XLA's handlers.
cmake_minimum_required(VERSION 3.24...3.31)
project(jseq LANGUAGES CXX)

option(JSEQ_KERNEL_TESTS "Build the core and tests/backends/cpu/csrc, without XLA or Python" OFF)
set(JSEQ_XLA_HEADERS "" CACHE PATH "A jaxlib's include folder, if not that of Python's own jaxlib")

if(WIN32)
  message(FATAL_ERROR "The kernel does not support Windows")
elseif(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernel uses the vector extensions of GCC and Clang")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# Never -march=native, since a wheel runs on other machines, nor -ffast-math, which loses NaN.
add_compile_options(-ffp-contract=fast -Wall -Wextra)

set(package_dir jseq/_src/backends)
set(csrc ${PROJECT_SOURCE_DIR}/${package_dir}/cpu/csrc)
include_directories(${package_dir} ${csrc})

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" JSEQ_X86_64)
find_package(Threads REQUIRED)

file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS ${csrc}/*.cc)
list(REMOVE_ITEM common_sources ${csrc}/ffi.cc ${csrc}/kernel.cc)
add_library(jseq_core STATIC ${common_sources})
target_link_libraries(jseq_core PUBLIC Threads::Threads)

# Adds a copy of kernel.cc, compiled with the given flags, to the core.
function(add_instruction_set name)
  add_library(jseq_kernel_${name} OBJECT ${csrc}/kernel.cc)
  target_compile_definitions(jseq_kernel_${name} PRIVATE JSEQ_ISA=${name})
  target_compile_options(jseq_kernel_${name} PRIVATE ${ARGN})
  target_sources(jseq_core PRIVATE $<TARGET_OBJECTS:jseq_kernel_${name}>)
endfunction()

# Narrowest first: of an inline function that several objects share, the linker keeps the first.
add_instruction_set(baseline)
if(JSEQ_X86_64)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mf16c)
endif()

if(JSEQ_KERNEL_TESTS)
  enable_testing()
  add_subdirectory(tests/backends/cpu/csrc)
  return()
endif()

if(NOT JSEQ_XLA_HEADERS)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE JSEQ_XLA_HEADERS
    COMMAND_ERROR_IS_FATAL ANY)
endif()

# The GPU's kernels and narrow loops are compiled when used. Only their launchers are built here.
add_library(jseq MODULE ${csrc}/ffi.cc ${package_dir}/cuda/csrc/launch.cc
                        ${package_dir}/machine/csrc/call.cc)
set_target_properties(jseq PROPERTIES PREFIX lib SUFFIX .so)
target_include_directories(jseq SYSTEM PRIVATE ${JSEQ_XLA_HEADERS})
# The whole archive is linked in its own order; otherwise objects are pulled in as they are needed.
target_link_libraries(jseq PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,jseq_core> ${CMAKE_DL_LIBS})

if(SKBUILD_STATE STREQUAL "editable")
  # The library is looked for beside the Python sources.
  install(TARGETS jseq DESTINATION ${PROJECT_SOURCE_DIR}/${package_dir})
else()
  install(TARGETS jseq DESTINATION ${package_dir})
endif()
