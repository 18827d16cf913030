tutti_test(bootstrap tutti_bootstrap)
