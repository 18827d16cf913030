tutti_test(base tutti_base)
target_compile_definitions(base_test PRIVATE SETTINGS_PAGE="${PROJECT_SOURCE_DIR}/docs/settings.md")

add_custom_target(settings_page
  COMMAND ${CMAKE_COMMAND} -E env REWRITE_SETTINGS_PAGE=1
    $<TARGET_FILE:base_test> --gtest_filter=SettingsPage.* --gtest_brief=1
  DEPENDS base_test
  COMMENT "Rewriting the table in docs/settings.md"
  VERBATIM)
