# This code has no threads.
if(TUTTI_SANITIZE STREQUAL thread)
  return()
endif()

tutti_test(schedule tutti_schedule)
target_compile_definitions(schedule_test PRIVATE TUNE_SAMPLE="${CMAKE_CURRENT_SOURCE_DIR}/version-1.tune")
