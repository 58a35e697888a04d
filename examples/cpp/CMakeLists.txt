# A project of its own, on an installed Tiffin.
cmake_minimum_required(VERSION 3.22)
project(round_trip LANGUAGES CXX)

find_package(tiffin 0.1 REQUIRED)
add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE tiffin::tiffin)
