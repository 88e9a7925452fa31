cmake_minimum_required(VERSION 3.20)

include(cmake/header.cmake)
file(GLOB public_headers CONFIGURE_DEPENDS libcore/include/*.h)
covey_read_headers("${public_headers}" header_version header_functions)
project(covey VERSION ${header_version} DESCRIPTION "Collective communication on GPU and host memory" LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    message(FATAL_ERROR "Covey runs on Linux. On another system, use WSL2 or a container.")
endif()
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT SKBUILD)
    set(standalone ON)
else()
    set(standalone OFF)
endif()
if(standalone AND NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "The build type" FORCE)
endif()

option(COVEY_TESTS "Build the C tests" ${standalone})
option(COVEY_SIMULATOR "With the tests, build the GPU simulator if there is a C++ compiler" ON)
option(COVEY_BENCH "Build the benchmark programs" ${standalone})
option(COVEY_PYTHON "Build the Python extension" OFF)
option(COVEY_LTO "Optimise at link time, which ties libcovey.a to this compiler" OFF)
option(COVEY_WERROR "Treat warnings as errors" OFF)
set(COVEY_SANITIZE "" CACHE STRING "Sanitizers to build with, as in -fsanitize=")

include(GNUInstallDirs)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(COVEY_SANITIZE)
    add_compile_options(-fsanitize=${COVEY_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${COVEY_SANITIZE})
endif()

# How the core is compiled. Code that reaches into it, such as a test, links this too.
add_library(covey_internal INTERFACE)
target_compile_definitions(covey_internal INTERFACE _GNU_SOURCE)
target_include_directories(covey_internal INTERFACE libcore libcore/include bindings/ir ${PROJECT_SOURCE_DIR})
target_compile_options(covey_internal INTERFACE
    -ffp-contract=off -Wall -Wextra $<$<BOOL:${COVEY_WERROR}>:-Werror>
    "$<$<COMPILE_LANGUAGE:C>:-Wshadow;-Wstrict-prototypes;-Wmissing-prototypes;-Werror=implicit-function-declaration>")
set(system_libraries pthread dl m)

file(GLOB device_library_sources CONFIGURE_DEPENDS LIST_DIRECTORIES false bindings/ir/[!.]*)
list(APPEND device_library_sources ${PROJECT_SOURCE_DIR}/libcore/base/type_table.h)
file(GLOB embedded_files CONFIGURE_DEPENDS LIST_DIRECTORIES false kernels/[!.]*)
list(APPEND embedded_files ${device_library_sources} ${PROJECT_SOURCE_DIR}/libcore/comm/signature.h)
add_custom_command(OUTPUT embedded.c
    COMMAND ${CMAKE_COMMAND} -DOUTPUT=embedded.c "-DFILES=${embedded_files}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${embedded_files} cmake/embed.cmake
    COMMENT "Embedding the GPU sources"
    VERBATIM)

file(GLOB core_sources CONFIGURE_DEPENDS libcore/*/*.c)
add_library(covey_objects OBJECT ${core_sources} ${PROJECT_BINARY_DIR}/embedded.c)
target_link_libraries(covey_objects PRIVATE covey_internal)
target_compile_options(covey_objects PRIVATE -fno-semantic-interposition "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
set_target_properties(covey_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(covey SHARED $<TARGET_OBJECTS:covey_objects>)
add_library(covey_static STATIC $<TARGET_OBJECTS:covey_objects>)
add_library(covey::covey ALIAS covey)
add_library(covey::static ALIAS covey_static)
foreach(library covey covey_static)
    target_include_directories(${library} INTERFACE
        $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/libcore/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
    target_link_libraries(${library} PRIVATE ${system_libraries})
endforeach()
set_target_properties(covey_static PROPERTIES OUTPUT_NAME covey EXPORT_NAME static)

# nodelete, because Covey's threads and fork handlers may outlive a dlclose.
list(JOIN header_functions ";\n        " exports)
configure_file(cmake/covey.map.in covey.map @ONLY)
target_link_options(covey PRIVATE
    LINKER:--version-script=${PROJECT_BINARY_DIR}/covey.map LINKER:-Bsymbolic LINKER:-z,nodelete)
set_target_properties(covey PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${PROJECT_BINARY_DIR}/covey.map)

if(COVEY_LTO)
    include(CheckIPOSupported)
    check_ipo_supported(RESULT lto_supported LANGUAGES C)
    set_target_properties(covey_objects covey covey_static PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${lto_supported})
endif()

# The reduction loops are templates, which are slow in every way unless folded, and are reached only through a table.
file(GLOB level_sources libcore/cpu/level_*.c)
set(level_options -O2 -g0 -fno-lto)
if(COVEY_SANITIZE MATCHES address) # with which each would take a minute to compile
    list(APPEND level_options -O1 -fno-sanitize-address-use-after-scope)
endif()
set_source_files_properties(${level_sources} PROPERTIES COMPILE_OPTIONS "${level_options}")

if(SKBUILD)
    set_target_properties(covey_static PROPERTIES EXCLUDE_FROM_ALL ON)
else()
    include(cmake/install.cmake)
endif()

add_subdirectory(bindings/nccl)
if(COVEY_PYTHON)
    add_subdirectory(bindings/python)
endif()
if((COVEY_BENCH OR SKBUILD) AND EXISTS ${PROJECT_SOURCE_DIR}/bench/CMakeLists.txt)
    add_subdirectory(bench)
endif()
if(COVEY_TESTS)
    enable_testing()
    add_subdirectory(examples/plugins)
    add_subdirectory(tests/c)
    add_subdirectory(examples/c EXCLUDE_FROM_ALL) # for clang-tidy; the tests build them as a user does
    if(COVEY_SIMULATOR AND EXISTS ${PROJECT_SOURCE_DIR}/tests/simulator/CMakeLists.txt)
        include(CheckLanguage)
        check_language(CXX)
        if(CMAKE_CXX_COMPILER)
            enable_language(CXX)
            add_subdirectory(tests/simulator)
        else()
            message(STATUS "No C++ compiler, so the GPU simulator and its tests are left out")
        endif()
    endif()
    add_subdirectory(tests/nccl)
endif()
