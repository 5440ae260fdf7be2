# The core's tests, which need neither XLA nor Python. run.sh builds them in several ways.
set(other_checks check_int8.cc check_products.cc check_programs.cc check_quota.cc)
add_executable(check_core check_core.cc ${other_checks})
target_link_libraries(check_core PRIVATE jseq_core)
# They take far longer to optimise than to run.
set_source_files_properties(${other_checks} PROPERTIES COMPILE_OPTIONS -O1)

# AVX-512's vectors and tiles, compiled to plain instructions so that a sanitizer sees them anywhere.
option(JSEQ_TEST_WIDEST "Also test AVX-512's tiles without its instructions" OFF)
if(JSEQ_TEST_WIDEST)
  add_library(jseq_kernel_widest OBJECT ${csrc}/kernel.cc)
  target_compile_definitions(jseq_kernel_widest PRIVATE JSEQ_ISA=widest JSEQ_WIDEST)
  target_compile_options(jseq_kernel_widest PRIVATE -Wno-psabi)
  target_sources(check_core PRIVATE $<TARGET_OBJECTS:jseq_kernel_widest>)
  target_compile_definitions(check_core PRIVATE JSEQ_TEST_WIDEST)
endif()
