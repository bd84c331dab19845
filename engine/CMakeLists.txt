add_subdirectory(support)
add_subdirectory(runs)
add_subdirectory(service)
add_subdirectory(service/serve)
