tutti_test(lifetime tutti_support tutti_api)
# It looks at the free memory of the whole GPU.
tutti_run_alone(lifetime "[.]GivesBackWhatTheStatisticsPromise/(cuda|hip)$")
