cmake_minimum_required(VERSION 3.18)
project(ovtf_backend CXX)

find_package(OpenVINO REQUIRED COMPONENTS Runtime)

add_library(ovtf_backend SHARED backend.cc)
target_link_libraries(ovtf_backend PRIVATE openvino::runtime)
set_target_properties(ovtf_backend PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

install(TARGETS ovtf_backend LIBRARY DESTINATION lib)
install(FILES ovtf_backend.h DESTINATION include)
