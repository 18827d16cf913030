tutti_test(transport tutti_support tutti_api)
# They look at the free memory of the whole GPU.
tutti_run_alone(transport "[.](FreeingGivesTheMemoryBack|DestroyingTheCommunicatorMakes|UnmappedMemoryComesBack).*/(cuda|hip)$")
