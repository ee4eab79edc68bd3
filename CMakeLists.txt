cmake_minimum_required(VERSION 3.26)
project(jax_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(JAX_KERNELS_WERROR "Treat warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB SOURCES CONFIGURE_DEPENDS ffi/*.cc)
nanobind_add_module(_ffi STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE ${SOURCES})
target_include_directories(_ffi PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(_ffi SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(_ffi PRIVATE -Wall -Wextra $<$<BOOL:${JAX_KERNELS_WERROR}>:-Werror>)
install(TARGETS _ffi LIBRARY DESTINATION jax_kernels)
