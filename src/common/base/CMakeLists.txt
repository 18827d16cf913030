tutti_layer(base fmt::fmt Threads::Threads)
target_compile_definitions(tutti_base PUBLIC TUTTI_VERSION_TEXT="${PROJECT_VERSION}")
