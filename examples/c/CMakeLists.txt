cmake_minimum_required(VERSION 3.24)
project(gradvar_example LANGUAGES C)

find_package(gradvar 0.1 REQUIRED)

add_executable(train train.c)
set_target_properties(train PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(train PRIVATE -Wall -Wextra -pedantic)
target_link_libraries(train PRIVATE gradvar::gradvar)

enable_testing()
add_test(NAME train COMMAND train)
