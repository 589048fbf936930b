cmake_minimum_required(VERSION 3.24)
project(gradvar VERSION 0.2.0 LANGUAGES CXX)

set(GRADVAR_CUDA AUTO CACHE STRING "Build the native CUDA launcher: AUTO, ON or OFF")
option(GRADVAR_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${GRADVAR_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
# & between two tests is deliberate in the kernels: it takes no branch.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-bitwise-instead-of-logical>")
include_directories(csrc csrc/include)

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "Building without OpenMP, so gradvar will use one thread")
endif()
find_package(Threads REQUIRED)

# An nvcc that cannot build the kernels counts as none, and `gradvar info` says why.
set(with_cuda ${GRADVAR_CUDA})
set(nvcc_fault "")
if(GRADVAR_CUDA)
  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE)
  if(nvcc)
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
    if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12)
      set(nvcc_fault "version ${CMAKE_MATCH_1} is too old")
    endif()
  endif()
  if(GRADVAR_CUDA STREQUAL "AUTO" AND NOT nvcc_fault)
    include(CheckLanguage)
    check_language(CUDA)
    set(with_cuda ${CMAKE_CUDA_COMPILER})
    if(nvcc AND NOT with_cuda)
      set(nvcc_fault "it does not work with this host compiler")
    endif()
  endif()
  if(nvcc_fault AND NOT GRADVAR_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "GRADVAR_CUDA is ON, but ${nvcc} cannot be used: ${nvcc_fault}")
  elseif(nvcc_fault)
    message(WARNING "Building without ${nvcc}: ${nvcc_fault}. The extra cuda12 gives GPU support through CuPy")
    set(with_cuda OFF)
    set(nvcc_fault " (${nvcc_fault})")
  endif()
endif()
if(with_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # PTX alone, which the driver compiles for any card on first use and then keeps. Machine code
    # for the usual cards would take as long to build as all the rest. Tensor cores take bfloat16
    # and TF32 from 8.0 on.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-virtual)
  endif()
  enable_language(CUDA)
endif()

# ---- The C library

# An operation's cpu_*.cpp files are compiled once per instruction set, and its others once.
file(GLOB sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp csrc/runtime/call.cpp
     csrc/primitives/*/*.cpp csrc/ops/*/*.cpp)
file(GLOB per_isa_sources CONFIGURE_DEPENDS csrc/primitives/*/cpu_*.cpp csrc/ops/*/cpu_*.cpp)
list(REMOVE_ITEM sources ${per_isa_sources})

add_library(gradvar SHARED ${sources})
target_link_libraries(gradvar PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX> Threads::Threads ${CMAKE_DL_LIBS})
# Most of a small file's time would go to parsing these.
target_precompile_headers(gradvar PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<algorithm$<ANGLE-R>>" "$<$<COMPILE_LANGUAGE:CXX>:<cmath$<ANGLE-R>>"
                          "$<$<COMPILE_LANGUAGE:CXX>:<string$<ANGLE-R>>" "$<$<COMPILE_LANGUAGE:CXX>:<vector$<ANGLE-R>>")
target_link_options(gradvar PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/exports.map")

function(add_instruction_set name)
  add_library(gradvar_${name} OBJECT ${per_isa_sources})
  target_compile_definitions(gradvar_${name} PRIVATE GRADVAR_ISA=${name})
  target_compile_options(gradvar_${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-trapping-math ${ARGN})
  target_precompile_headers(gradvar_${name} PRIVATE csrc/cpu/vector.h)
  target_link_libraries(gradvar PRIVATE gradvar_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

if(with_cuda)
  target_sources(gradvar PRIVATE csrc/runtime/launcher.cu csrc/ops/kernels.cu)
  set_target_properties(gradvar PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_compile_options(gradvar PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0>")
else()
  target_sources(gradvar PRIVATE csrc/runtime/no_launcher.cpp)
  set_source_files_properties(csrc/runtime/no_launcher.cpp PROPERTIES
                              COMPILE_DEFINITIONS "GRADVAR_NVCC_FAULT=\"${nvcc_fault}\"")
endif()

target_include_directories(gradvar INTERFACE $<INSTALL_INTERFACE:include>)
install(TARGETS gradvar EXPORT gradvar LIBRARY DESTINATION lib)
install(FILES csrc/include/gradvar.h DESTINATION include)
install(EXPORT gradvar NAMESPACE gradvar:: FILE gradvarConfig.cmake DESTINATION lib/cmake/gradvar)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(gradvarConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/gradvarConfigVersion.cmake DESTINATION lib/cmake/gradvar)

# ---- The Python extension, and the kernel sources that CuPy compiles

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE gradvar)
  # As one unit, because most of each file's time would go to pybind11's headers.
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../lib" UNITY_BUILD ON)
  install(TARGETS _native LIBRARY DESTINATION _backend)
  install(DIRECTORY csrc/core csrc/cuda csrc/primitives csrc/ops DESTINATION kernels FILES_MATCHING
          PATTERN "*.cuh" PATTERN "*params.h" PATTERN "*jobs.h" PATTERN "portable.h" PATTERN "view.h"
          PATTERN "kinks.h" PATTERN "exact.h")
endif()
