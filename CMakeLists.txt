cmake_minimum_required(VERSION 3.18...3.31)
project(corral LANGUAGES CXX)

option(CORRAL_SANITIZE "Build with AddressSanitizer" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One module per instruction set, so that the linker can never share an AVX-512 function with the baseline.
function(add_core name)
  nanobind_add_module(_${name} NOMINSIZE src/corral/fused/core/binding.cpp)
  target_compile_definitions(_${name} PRIVATE CORRAL_MODULE=_${name})
  # Never -ffast-math: it would lose NaNs, and linking it changes the floating-point mode of the whole process.
  target_compile_options(_${name} PRIVATE -O3 -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  if(CORRAL_SANITIZE)
    target_compile_options(_${name} PRIVATE -O1 -g -fsanitize=address)
    target_link_options(_${name} PRIVATE -fsanitize=address)
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION corral/fused)
endfunction()

add_core(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_core(avx2 -mavx2 -mfma)
  add_core(avx512 -mavx512f -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
endif()
