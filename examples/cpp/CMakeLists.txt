# cmake -S examples/cpp -B build/cpp -DCMAKE_PREFIX_PATH="$(python -c 'import torch_gemm; print(torch_gemm.cmake_prefix_path)')"
# cmake --build build/cpp && build/cpp/mlp
cmake_minimum_required(VERSION 3.18)
project(tgemm_example LANGUAGES CXX)

find_package(tgemm REQUIRED)

add_executable(mlp mlp.cpp)
target_link_libraries(mlp PRIVATE tgemm::tgemm)
