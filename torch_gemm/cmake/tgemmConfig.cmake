# Defines tgemm::tgemm: the header, the library and LibTorch. Put torch_gemm.cmake_prefix_path on CMAKE_PREFIX_PATH.
# It does without find_package(Torch), which needs the CUDA toolkit, and may be used beside it.
if(TARGET tgemm::tgemm)
  return()
endif()

get_filename_component(tgemm_package "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
find_path(TGEMM_TORCH_DIR include/ATen/ATen.h REQUIRED)

add_library(tgemm::tgemm INTERFACE IMPORTED)
target_compile_features(tgemm::tgemm INTERFACE cxx_std_20)
target_include_directories(tgemm::tgemm INTERFACE
  "${tgemm_package}/include" "${TGEMM_TORCH_DIR}/include" "${TGEMM_TORCH_DIR}/include/torch/csrc/api/include")
# Loading these registers their operators. A program names none of their symbols, so the linker would drop them.
target_link_libraries(tgemm::tgemm INTERFACE
  -Wl,--push-state,--no-as-needed
  "${tgemm_package}/_C.abi3.so"
  "${TGEMM_TORCH_DIR}/lib/libtorch.so"
  "${TGEMM_TORCH_DIR}/lib/libtorch_cuda.so"
  "${TGEMM_TORCH_DIR}/lib/libtorch_cpu.so"
  "${TGEMM_TORCH_DIR}/lib/libc10.so"
  -Wl,--pop-state)
