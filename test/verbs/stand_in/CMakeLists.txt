# It has the name of the real library, so the transport finds it loaded.
add_library(stand_in_verbs SHARED library/devices.cpp library/queues.cpp)
set_target_properties(stand_in_verbs PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

tutti_test(stand_in_verbs tutti_support tutti_api stand_in_verbs)

# Relays need several GPUs.
function(tutti_test_relays machine library filter)
  if(TARGET ${library})
    add_test(NAME ${machine}.relays COMMAND ${PROJECT_SOURCE_DIR}/scripts/simulate --build ${PROJECT_BINARY_DIR} ${machine}
      $<TARGET_FILE:stand_in_verbs_test> --gtest_filter=${filter})
    set_tests_properties(${machine}.relays PROPERTIES LABELS simulator TIMEOUT 300)
  endif()
endfunction()
tutti_test_relays(dgx-h100 simulated_cuda "Relayed.*/cuda")
tutti_test_relays(mi300x simulated_amdhip64 "Relayed.*/hip")
