find_package(GTest REQUIRED)
include(GoogleTest)

tutti_add_folders()
